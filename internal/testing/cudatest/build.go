// Package cudatest builds a stand-in for libcuda, so that tests run package cuda's own code without a GPU.
//
// The stand-in is compiled against the real cuda.h. It checks symbol versions, arguments and the current
// context, runs the kernel template compiled for the host, and shares memory between processes. It is
// synchronous: a call does its work before it returns, and waiting on a word blocks the caller. Passing
// on it is not passing on a GPU, and its timings mean nothing.
//
// Freeing memory that another process has open, or closing a mapping twice, breaks the context. A call
// that the capture modes prohibit invalidates the graph capture, as on a GPU.
//
// It shows two GPUs, or as many as GPUCOMM_TEST_GPUS says. With GPUCOMM_TEST_NO_STREAM_MEM_OPS set they
// lack stream memory operations. Building needs g++, and the CUDA headers in $GPUCOMM_TEST_TOOLS/cuda.
package cudatest

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/kernels"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

const libraryName = "libcuda.so.1"

//go:embed testdata/*
var standIn embed.FS

// -Bsymbolic keeps the library's calls to itself away from a real libcuda.
var flags = strings.Fields(`-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -Wall -Wextra -Werror
	-Wno-maybe-uninitialized -shared -fPIC -Wl,-Bsymbolic,-soname,` + libraryName + ` -o ` + libraryName)

// Target returns the folder that holds the CUDA toolkit's include and lib, or calls [testenv.Missing].
// Under -short it skips the test, and so do Dir and Load.
func Target(t testing.TB) string {
	t.Helper()
	if testing.Short() {
		t.Skip("-short compiles nothing")
	}
	return testenv.Tool(t, "cuda", "targets", map[string]string{"amd64": "x86_64-linux", "arm64": "sbsa-linux"}[runtime.GOARCH])
}

// Dir returns a folder that holds the stand-in as libcuda.so.1, for a child process's LD_LIBRARY_PATH.
// It is built once for each version of its sources, and kept in the user's cache folder.
func Dir(t testing.TB) string {
	t.Helper()
	include := filepath.Join(Target(t), "include")
	if _, err := exec.LookPath("g++"); err != nil {
		testenv.Missing(t, "g++")
	}
	dir, err := build(include)
	if err != nil {
		t.Fatalf("building the stand-in for libcuda: %v", err)
	}
	return dir
}

// sources returns all that is compiled. The file all.cpp includes the rest.
func sources() (fstest.MapFS, error) {
	files, all := fstest.MapFS{}, ""
	for pattern, tree := range map[string]fs.FS{"testdata/*": standIn, "*": kernels.Template} {
		names, err := fs.Glob(tree, pattern)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			data, err := fs.ReadFile(tree, name)
			if err != nil {
				return nil, err
			}
			files[path.Base(name)] = &fstest.MapFile{Data: data}
			if path.Ext(name) == ".cpp" {
				all += fmt.Sprintf("#include %q\n", path.Base(name))
			}
		}
	}
	for _, t := range kernels.Types() {
		all += kernels.Source(t)
	}
	files["all.cpp"] = &fstest.MapFile{Data: []byte(all)}
	return files, nil
}

func build(include string) (string, error) {
	files, err := sources()
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	_, _ = fmt.Fprint(hash, include, flags)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		hash.Write(files[name].Data)
	}
	dir := filepath.Join(cache, "gpucomm", fmt.Sprintf("cudatest-%x", hash.Sum(nil)[:8]))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}

	// Packages are tested in parallel, and only the first need build.
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	if _, err := os.Stat(filepath.Join(dir, libraryName)); err == nil {
		return dir, nil
	}
	work := filepath.Join(dir, "work")
	if err := errors.Join(os.RemoveAll(work), os.CopyFS(work, files)); err != nil {
		return "", err
	}
	cmd := exec.Command("g++", append([]string{"-isystem", include, "all.cpp"}, flags...)...)
	cmd.Dir = work
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return dir, os.Rename(filepath.Join(work, libraryName), filepath.Join(dir, libraryName))
}
