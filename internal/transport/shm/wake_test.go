package shm

import (
	"flag"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

var (
	seed     = flag.Uint64("seed", 1, "the seed of the trials of sleeping and waking")
	fraction = flag.Float64("share", 1, "the fraction of those to run")
)

func getIterationCount(whole float64) int64 {
	if testenv.IsLong() {
		return int64(whole * *fraction)
	}
	return 2000
}

// addRandomDelay widens the windows between the steps of a protocol.
func addRandomDelay(rng *rand.Rand) {
	switch n := rng.IntN(1024); {
	case n == 0:
		wait.Sleep(50 * time.Microsecond)
	case n < 32:
		runtime.Gosched()
	case n < 512:
		for end := wait.Now() + time.Duration(n); wait.Now() < end; {
		}
	}
}

// Two ranks pass checksummed frames back and forth, at times more than a ring holds. Neither spins,
// and no tick wakes them, so a lost wake-up would last until the test times out.
func TestRingsLoseNoWakeUpAndReuseNoCellEarly(t *testing.T) {
	nodes, _ := openSegments(t, 2)
	var sleeps, frames atomic.Int64
	var ranks sync.WaitGroup
	for rank, node := range nodes {
		ranks.Go(func() {
			shared, own := rand.New(rand.NewPCG(*seed, 0)), rand.New(rand.NewPCG(*seed, uint64(rank+1)))
			waitUntil := func(done func() bool) {
				for !t.Failed() && !done() {
					addRandomDelay(own)
					key := node.GetEventCount().Arm()
					if addRandomDelay(own); done() {
						return
					}
					addRandomDelay(own)
					start := wait.Now()
					node.GetEventCount().Sleep(key, 30*time.Second)
					if sleeps.Add(1); wait.Now()-start >= 30*time.Second {
						t.Errorf("rank %d was not woken", rank)
					}
				}
			}
			type head struct{ sum, number, last uint32 }
			var next [2]uint32 // the frames so far, by sender
			last, got := false, 0
			check := receiverFunc(func(frame []byte) {
				h := (*head)(unsafe.Pointer(&frame[0]))
				if addRandomDelay(own); h.sum != crc32.ChecksumIEEE(frame[4:]) || h.number != next[1-rank] {
					t.Errorf("frame %d is %+v", next[1-rank], *h)
				}
				next[1-rank]++
				last, got = h.last == 1, got+1
			})
			for turn := 0; !last && !t.Failed(); turn++ {
				count, longest := 1, 200
				if shared.IntN(2000) == 0 || turn < 4 {
					count, longest = 600, []int{56, node.MaxFrame()}[turn/2%2]
				}
				if turn%2 != rank {
					waitUntil(func() bool {
						_, err := node.Poll(check)
						return !assert.NoError(t, err) || got == count
					})
					got = 0
					continue
				}
				last = sleeps.Load() >= getIterationCount(1e7) && frames.Load() >= getIterationCount(1e7)
				for range count {
					var frame []byte
					n := 12 + own.IntN(longest-11)
					if waitUntil(func() bool { frame = node.Reserve(1-rank, n); return frame != nil }); frame == nil {
						return
					}
					h := (*head)(unsafe.Pointer(&frame[0]))
					frame[n-1]++
					h.number, h.last = next[rank], map[bool]uint32{true: 1}[last]
					h.sum = crc32.ChecksumIEEE(frame[4:])
					next[rank]++
					addRandomDelay(own)
					assert.NoError(t, node.Commit(1-rank))
				}
				frames.Add(int64(count))
			}
		})
	}
	ranks.Wait()
	t.Logf("%d sleeps, %d frames", sleeps.Load(), frames.Load())
}

func TestTeamsReuseNoSlotEarly(t *testing.T) {
	const size = 3
	_, segments := openSegments(t, size)
	var sleeps atomic.Int64
	var ranks sync.WaitGroup
	for rank, segment := range segments {
		ranks.Go(func() {
			shared, own := rand.New(rand.NewPCG(*seed, 0)), rand.New(rand.NewPCG(*seed, uint64(rank+1)))
			team, src, dst := segment.NewTeam(0, nil), make([]int64, 64), make([]int64, 64*size)
			w := &transport.Waiter{Policy: new(wait.Policy), AbortChecker: checkerFunc(func() error {
				sleeps.Add(1)
				addRandomDelay(own)
				return segment.CheckNotAborted()
			})}
			for epoch := range getIterationCount(1e6) {
				n := 1 + shared.IntN(len(src))
				for i := range n {
					src[i] = epoch*size + int64(rank)
				}
				var c transport.Call
				c.SetBytes(&transport.Call{Rank: rank, Size: size}, transport.AllGather, 8*n, memory.Of(dst[:n*size]), memory.Of(src[:n]))
				team.PostHeader(&c)
				addRandomDelay(own)
				err := transport.Do(team, w, &c)
				for i, got := range dst[:n*size] {
					if err != nil || got != epoch*size+int64(i/n) {
						t.Errorf("epoch %d: rank %d has %d from rank %d (%v)", epoch, rank, got, i/n, err)
						segment.AbortComm(nil)
						return
					}
				}
			}
		})
	}
	ranks.Wait()
	t.Logf("%d sleeps, %d epochs", sleeps.Load(), getIterationCount(1e6))
}

// A team's sleeper wakes at each tick anyway, so a missing notification would only make it slow.
func TestPostAndAbortNotifyATeamsEventCount(t *testing.T) {
	nodes, segments := openSegments(t, 2)
	team := segments[0].NewTeam(0, nil)
	requireNotified := func(events *wait.EventCount, event func()) {
		key := events.Arm()
		event()
		require.NotEqual(t, key, events.Arm())
	}
	requireNotified(team.events, func() {
		segments[1].NewTeam(0, nil).PostHeader(&transport.Call{Signature: transport.Signature{Kind: transport.Barrier}, Size: 2})
	})
	laneTeam := segments[0].NewLaneTeam(7, nil)
	abort := func() { segments[1].AbortComm(nil) }
	for _, events := range []*wait.EventCount{nodes[0].GetEventCount(), &nodes[0].segment.getHeader().teamEvents, team.events, laneTeam.events} {
		segments[0].state.abortedBy.Store(0)
		team.events.Arm()
		requireNotified(events, abort)
	}
}
