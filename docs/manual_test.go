package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// page is a Markdown file: its prose, and its fenced blocks by language.
type page struct {
	path, prose string
	blocks      map[string][]string
}

var fenced = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func readPage(t *testing.T, path string) page {
	t.Helper()
	text := read(t, path)
	p := page{path, fenced.ReplaceAllString(text, ""), map[string][]string{}}
	for _, block := range fenced.FindAllStringSubmatch(text, -1) {
		require.Contains(t, []string{"go", "sh", "text"}, block[1], "%s: a block is go or sh, which are run, or text", path)
		p.blocks[block[1]] = append(p.blocks[block[1]], block[2])
	}
	return p
}

// manual returns the README first.
func manual(t *testing.T) (pages []page) {
	t.Helper()
	paths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	for _, path := range append([]string{"../README.md", "../CHANGELOG.md"}, paths...) {
		pages = append(pages, readPage(t, path))
	}
	return pages
}

// matches returns the first group of every match.
func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func (p page) anchors() []string {
	headings := matches(`(?m)^#+ (.*)$`, p.prose)
	for i, heading := range headings {
		headings[i] = strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	}
	return headings
}

func TestLinksResolve(t *testing.T) {
	pages := manual(t)
	for _, p := range pages {
		for _, link := range matches(`(?:^|\W)\[[^\]]+\]\(([^):]+)\)`, p.prose) {
			file, anchor, _ := strings.Cut(link, "#")
			target := p.path
			if file != "" {
				target = filepath.Join(filepath.Dir(p.path), file)
			}
			if _, err := os.Stat(target); assert.NoError(t, err, p.path) && anchor != "" {
				assert.Contains(t, readPage(t, target).anchors(), anchor, "%s links to %s", p.path, link)
			}
		}
		for _, path := range matches("`((?:comm|internal|device|ci|cmd|examples|bench)/[\\w/.]+)`", p.prose) {
			_, err := os.Stat(filepath.Join("..", path))
			assert.NoError(t, err, p.path)
		}
	}
	for _, p := range pages[2:] {
		assert.Contains(t, pages[0].prose, "](docs/"+p.path+")", "the README lists every page")
	}
}

// source returns all the Go that programs and tests import.
func source(t *testing.T) string {
	t.Helper()
	var all strings.Builder
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			all.WriteString(read(t, path))
		}
		return err
	}))
	return all.String()
}

func TestSettingsAreThoseOfTheCode(t *testing.T) {
	const variable = `(GPUCOMM_[A-Z_]*[A-Z])`
	code, cluster := source(t), read(t, "cluster.md")
	known := slices.Compact(slices.Sorted(slices.Values(matches(`"`+variable+`["=]`, code))))
	require.Contains(t, known, "GPUCOMM_GPU_AWARE")
	documented := matches("`([A-Za-z_]+)`", cluster)
	for _, name := range known {
		assert.True(t, strings.HasPrefix(name, "GPUCOMM_TEST_") || slices.Contains(documented, name), "cluster.md lacks %s", name)
	}
	for _, option := range matches(`(?m)^func ([A-Z]\w+)\(.*\) Option \{`, read(t, "../comm/options.go")) {
		assert.True(t, strings.Contains(cluster+read(t, "memory.md"), option), "the manual lacks the option %s", option)
	}
	for _, p := range manual(t) {
		for _, name := range matches(variable, read(t, p.path)) {
			assert.True(t, strings.HasPrefix(name, "GPUCOMM_TEST_") || slices.Contains(known, name), "%s names %s, which nothing reads", p.path, name)
		}
	}
}

func TestNamesInProseExist(t *testing.T) {
	declared := matches(`(?m)^(?:func (?:\([^)]*\) )?|type |const |var |\t)([A-Z]\w*)`, source(t))
	for _, p := range manual(t) {
		for _, name := range matches("`(?:c|b|comm|buffer|reduceops|cuda|transport|conformance|driver)\\.([A-Z]\\w*)", p.prose) {
			assert.True(t, slices.Contains(declared, name), "%s names %s", p.path, name)
		}
	}
}
