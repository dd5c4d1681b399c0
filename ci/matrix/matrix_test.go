package matrix

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

var (
	chosen = flag.String("cells", "", "the cells to run, between spaces: names, their first parts, or all")
	list   = flag.Bool("list-cells", false, "print the names of the cells, and run nothing")
)

func TestMain(m *testing.M) {
	if flag.Parse(); !*list {
		m.Run()
		return
	}
	for _, c := range cells() {
		fmt.Println(c.name)
	}
}

// choose returns the cells that the names pick, in the matrix's order.
func choose(names []string) ([]cell, error) {
	picks := func(name string, c cell) bool {
		name = strings.Trim(strings.ReplaceAll(strings.ToLower(name), "-", "_"), "/")
		return name == "all" || strings.HasPrefix(c.name+"/", name+"/")
	}
	for _, name := range names {
		if !slices.ContainsFunc(cells(), func(c cell) bool { return picks(name, c) }) {
			return nil, fmt.Errorf("no cell is named %q; ci/test --list shows the names", name)
		}
	}
	return slices.DeleteFunc(cells(), func(c cell) bool {
		return !slices.ContainsFunc(names, func(name string) bool { return picks(name, c) })
	}), nil
}

func TestMatrix(t *testing.T) {
	if *chosen == "" {
		t.Skip("ci/test runs the matrix")
	}
	picked, err := choose(strings.Fields(*chosen))
	require.NoError(t, err)
	blackbox.ForgetSettings(t)
	t.Setenv("GPUCOMM_TEST_MPI", "") // or a cell might be skipped
	r := runner{blackbox.Checkout(t), t.TempDir()}

	rows := make([]string, len(picked))
	var lanes sync.WaitGroup
	for _, aside := range []bool{false, true} {
		lanes.Go(func() {
			for i, c := range picked {
				if c.aside == aside {
					rows[i] = r.row(t, c)
				}
			}
		})
	}
	lanes.Wait()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\ncell\tresult\ttime\ttags\tawareness\ttransport\troute of device memory\n%s\n", strings.Join(rows, "\n"))
	require.NoError(t, table.Flush())
}

type runner struct {
	blackbox.Shell
	bin string // holds the command in each build
}

// row runs a cell, and returns its row of the table.
func (r runner) row(t *testing.T, c cell) string {
	began, result, seen := time.Now(), "ok", ""
	if !t.Run(c.name, func(t *testing.T) { seen = r.run(t, c) }) {
		result = "FAIL"
	}
	return fmt.Sprintf("%s\t%s\t%.0f s\t%s", c.name, result, time.Since(began).Seconds(), cmp.Or(seen, "\t\t\t"))
}

var skipped = regexp.MustCompile(`(?m)^--- SKIP: (\w+)`)

// run returns the last four columns of the table.
func (r runner) run(t *testing.T, c cell) string {
	if c.point == nil {
		if match := skipped.FindStringSubmatch(r.command(t, c, nil)); match != nil {
			return "\t\t\t(" + match[1] + " was skipped)"
		}
		return ""
	}
	if c.command != nil {
		r.command(t, c, c.env())
	}
	return strings.Join(c.tags(), ",") + "\t" + r.check(t, *c.point)
}

// command prints the output in one piece, since two cells run at once.
func (r runner) command(t *testing.T, c cell, env []string) string {
	output, err := r.With(env...).Command(t.Context(), c.command...).CombinedOutput()
	fmt.Printf("\n== %s: %s\n%s", c.name, strings.Join(slices.Concat(env, c.command), " "), output)
	assert.NoError(t, err)
	return string(output)
}

func TestTheSuitesCoverEveryValue(t *testing.T) {
	has := func(what string, match func(point) bool) {
		require.True(t, slices.ContainsFunc(suites, match), "no suite runs with %s", what)
	}
	for name := range builds {
		has(name, func(p point) bool { return p.build == name })
	}
	for _, tag := range strings.Fields("nocuda nompi nonccl purego gpuaware_all gpuaware_no_reduce_ops gpuaware_no") {
		has(tag, func(p point) bool { return slices.Contains(p.tags(), tag) })
	}
	for _, transport := range transports {
		has(transport, func(p point) bool { return p.transport == transport || slices.Contains(p.mpis, transport) })
	}
	for _, awareness := range awarenesses {
		has(awareness, func(p point) bool { return p.awareness == awareness })
	}
	has("a variable", func(p point) bool { return p.source == byVariable })
}

func TestCellsAreChosenByTheFirstPartsOfTheirNames(t *testing.T) {
	for names, want := range map[string]int{
		"all": len(cells()), "check": len(transports) * len(awarenesses), "check/mpich5/ lint": len(awarenesses) + 1,
		"check/shm/no": 1, "Check/SHM/no-reduce-ops": 1, "suite suite/race": len(suites),
	} {
		picked, err := choose(strings.Fields(names))
		require.NoError(t, err)
		require.Len(t, picked, want, names)
	}
	_, err := choose([]string{"lint", "suite/rac"})
	require.ErrorContains(t, err, `"suite/rac"`)
}
