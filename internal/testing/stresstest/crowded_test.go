package stresstest

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

// reduceThriftily runs AllReduces, and fails if this rank burns its time waiting in them.
func reduceThriftily(ctx context.Context, t *testing.T, c *comm.Comm, rounds int) {
	before, start := cpuTime(t), time.Now()
	for round := range rounds {
		sum, err := comm.Combine(ctx, c, round, reduceops.Sum)
		require.NoError(t, err)
		require.Equal(t, c.Size()*round, sum)
	}
	ranktest.Say("took", time.Since(start)/time.Duration(rounds), "an AllReduce")
	require.Less(t, (cpuTime(t)-before)/time.Duration(rounds), time.Millisecond, "a rank that spins burns its whole time slice")
}

func TestEightRanksShareOneCore(t *testing.T) {
	job := ranktest.New(t, 8, func(ctx context.Context, _ int) {
		require.Equal(t, 1, runtime.NumCPU())
		c := join(ctx, t)
		reduceThriftily(ctx, t, c, extent(100, 10_000))
		require.NoError(t, c.Close())
	})
	runtime.LockOSThread() // a child inherits the affinity of the thread that starts it
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &all))
	for core := 0; one.Count() == 0; core++ {
		if all.IsSet(core) {
			one.Set(core)
		}
	}
	require.NoError(t, unix.SchedSetaffinity(0, &one))
	defer func() { require.NoError(t, unix.SchedSetaffinity(0, &all)) }()
	for rank := range 8 {
		job.Launch(rank, job.Command(rank))
	}
	job.Passes()
	t.Log(job.Await(0, "took"))
}

// quotaGroup makes a cgroup inside this process's own, with a fifth of a core. It skips the test if it may not.
func quotaGroup(t *testing.T) (dir string) {
	own, err := os.ReadFile("/proc/self/cgroup")
	require.NoError(t, err)
	root, file, quota := "/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "20000"
	found := regexp.MustCompile(`(?m):cpu(?:,cpuacct)?:(.*)$`).FindSubmatch(own)
	if found == nil { // version 2
		root, file, quota = "/sys/fs/cgroup", "cpu.max", "20000 100000"
		found = regexp.MustCompile(`(?m)^0::(.*)$`).FindSubmatch(own)
	}
	require.NotNil(t, found)
	if dir, err = os.MkdirTemp(filepath.Join(root, string(found[1])), "gpucomm-test"); err == nil {
		t.Cleanup(func() { require.NoError(t, os.Remove(dir)) })
		err = os.WriteFile(filepath.Join(dir, file), []byte(quota), 0)
	}
	if err != nil {
		t.Skip("no CPU quota can be set:", err)
	}
	return dir
}

// Under a quota every rank seems to have a core, but what one burns in waiting the others lose.
func TestRanksShareACPUQuota(t *testing.T) {
	testenv.Long(t)
	for _, ranks := range []int{2, 8} {
		t.Run(strconv.Itoa(ranks), func(t *testing.T) {
			var group string
			if !ranktest.IsChild() {
				group = quotaGroup(t)
			}
			job := ranktest.Start(t, ranks, func(ctx context.Context, rank int) {
				ranktest.Hear()
				c := join(ctx, t)
				reduceThriftily(ctx, t, c, 2_000_000/ranks/ranks)

				const work = 200 * time.Millisecond
				before := cpuTime(t)
				for rank == 0 && cpuTime(t)-before < work {
					continue
				}
				require.NoError(t, c.Do(ctx, comm.Barrier()))
				if used := cpuTime(t) - before; rank > 0 {
					ranktest.Say("used", used, "while rank 0 used", work)
					require.Less(t, used, work/10)
				}
				require.NoError(t, c.Close())
			})
			for rank := range ranks {
				require.NoError(t, os.WriteFile(filepath.Join(group, "cgroup.procs"), []byte(strconv.Itoa(job.Process(rank).Pid)), 0))
				job.Tell(rank)
			}
			job.Passes()
			t.Logf("took %s; a waiting rank used %s", job.Await(0, "took"), job.Await(1, "used"))
			stat, err := os.ReadFile(filepath.Join(group, "cpu.stat"))
			require.NoError(t, err)
			require.Regexp(t, `nr_throttled [1-9]`, string(stat), "the quota never bit")
		})
	}
}
