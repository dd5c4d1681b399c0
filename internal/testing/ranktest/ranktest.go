// Package ranktest runs part of a test as the ranks of a job, each a real process.
//
// The test runs twice over: as the parent, which starts the test binary again for each rank, and as
// each of those. So what comes before [Start] must be cheap and the same in both, and a test or
// subtest has one function for its ranks.
package ranktest

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

const envChild = "GPUCOMM_TEST_CHILD"

// Limit is how long a job may take before it counts as hung.
func Limit() time.Duration {
	if testenv.IsLong() {
		return time.Hour
	}
	return time.Minute
}

// Args returns the command line that runs t alone, for any launcher. It goes with [Env].
func Args(t testing.TB) []string {
	levels := strings.Split(t.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	// The timeout ends a rank whose parent has died.
	args := []string{os.Args[0], "-test.run=" + strings.Join(levels, "/"), "-test.timeout=" + (Limit() + 5*time.Second).String()}
	if testenv.IsLong() {
		args = append(args, "-long")
	}
	if dir := flag.Lookup("test.gocoverdir"); dir != nil && dir.Value.String() != "" {
		args = append(args, "-test.gocoverdir="+dir.Value.String())
	}
	return args
}

// Env returns the variables that make [IsChild] true.
func Env() []string {
	return []string{envChild + "=1", "GORACE=atexit_sleep_ms=0 " + os.Getenv("GORACE")}
}

// IsChild reports whether this process is a rank that a test has started.
func IsChild() bool { return os.Getenv(envChild) != "" }

// Child does nothing in the parent. In a rank it runs f and ends the test, whose failures then make
// the process fail.
func Child(t testing.TB, f func(ctx context.Context)) {
	t.Helper()
	if !IsChild() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), Limit()-5*time.Second)
	defer cancel()
	f(ctx)
	Say(finished)
	t.SkipNow()
}

// finished tells a rank that ran its function from one that matched no test.
const finished = "ranktest: finished"

// Say prints a line in a rank, for [Job.Await].
func Say(words ...any) { fmt.Println(words...) }

var input = bufio.NewScanner(os.Stdin)

// Hear waits in a rank for the next [Job.Tell].
func Hear() { input.Scan() }

// Run runs f as n ranks, and fails the test unless it passes in all. See [Start].
func Run(t testing.TB, n int, f func(ctx context.Context, rank int), env ...string) {
	t.Helper()
	Start(t, n, f, env...).Passes()
}

// Start runs f in each of n processes, in which comm.Join joins one job, with env added to their
// environment. They are killed when the test ends. It skips the test under -short.
func Start(t testing.TB, n int, f func(ctx context.Context, rank int), env ...string) *Job {
	t.Helper()
	j := New(t, n, f)
	for rank := range n {
		j.Launch(rank, j.Command(rank, env...))
	}
	return j
}

// New is [Start] without the processes, for a test that launches each in its own way.
func New(t testing.TB, n int, f func(ctx context.Context, rank int)) *Job {
	t.Helper()
	Child(t, func(ctx context.Context) {
		rank, _ := strconv.Atoi(os.Getenv(shm.EnvRank))
		f(ctx, rank)
	})
	if testing.Short() {
		t.Skip("starts processes")
	}
	server, err := shm.NewBootstrapServer(n)
	if err != nil {
		t.Fatal(err)
	}
	j := &Job{Server: server, t: t, ranks: make([]*process, n)}
	j.ctx, j.cancel = context.WithTimeout(context.Background(), Limit())
	t.Cleanup(j.Close)
	return j
}
