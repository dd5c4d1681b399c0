package blackbox

import (
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

// Version is the tag of the repository that [Publish] makes.
const Version = "v0.0.1"

// Origin is a git repository that stands for the public one.
type Origin struct {
	// URL starts with file://.
	URL string
	// Shell is in a clone. Its git finds the public URL at the origin, and reaches no other host.
	Shell
}

// Publish commits the checkout, with its uncommitted changes, to the branch main of a new repository.
func Publish(t testing.TB) Origin {
	t.Helper()
	checkout, bare, clone := Checkout(t), t.TempDir(), t.TempDir()
	url := "file://" + bare
	sh := checkout.With("GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=2",
		"GIT_CONFIG_KEY_0=url."+url+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+Module,
		"GIT_CONFIG_KEY_1=url."+url+".insteadOf", "GIT_CONFIG_VALUE_1=https://"+Module+".git", "GOPRIVATE="+Module)
	sh.Run(t, "git", "init", "--bare", "--initial-branch=main", bare)
	origin := sh.With("GIT_DIR="+bare, "GIT_WORK_TREE=.")
	origin.Run(t, "git", "add", "--all")
	origin.Run(t, "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--message=Snapshot")
	origin.Run(t, "git", "tag", Version)
	sh.Run(t, "git", "clone", url, clone)
	return Origin{url, sh.In(clone)}
}

// NewUser returns a shell in an empty folder, with an empty module cache and the origin as gpucomm's home.
// Other modules come from the checkout's cache as from a proxy, if they are there.
func (o Origin) NewUser(t testing.TB) Shell {
	t.Helper()
	proxy := "file://" + o.Run(t, "go", "env", "GOMODCACHE") + "/cache/download," + o.Run(t, "go", "env", "GOPROXY")
	// With -trimpath the build cache serves all users, wherever their modules lie.
	return o.In(t.TempDir()).With("GOMODCACHE="+t.TempDir(), "GOPROXY="+proxy, "GOSUMDB=off", "GOFLAGS=-modcacherw -trimpath")
}

//go:embed testdata/user
var user embed.FS

// NewModule makes the shell's folder a module that requires gpucomm. Its program checks an AllReduce
// of device buffers, and prints a [Report].
func NewModule(t testing.TB, sh Shell) {
	t.Helper()
	files, err := fs.Sub(user, filepath.Join("testdata", "user"))
	if err == nil {
		err = os.CopyFS(sh.Dir, files)
	}
	if err != nil {
		t.Fatal(err)
	}
	sh.Run(t, "go", "mod", "init", "example.com/user")
	sh.Run(t, "go", "get", Module+"/comm@"+Version)
}
