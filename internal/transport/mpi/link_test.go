//go:build !nompi

package mpi

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

const meetingVariable = "GPUCOMM_TEST_MPI_FOLDER"

func makeSyncDirectory(t *testing.T) string { return meetingVariable + "=" + t.TempDir() }

// writeMarkerFile and awaitOutsideMPI order ranks without letting MPI make progress.
func writeMarkerFile(t *testing.T, event string) {
	require.NoError(t, os.WriteFile(filepath.Join(os.Getenv(meetingVariable), event), nil, 0o600))
}

func awaitOutsideMPI(t *testing.T, event string) {
	require.Eventually(t, func() bool {
		_, err := os.Stat(filepath.Join(os.Getenv(meetingVariable), event))
		return err == nil
	}, 20*time.Second, time.Millisecond, event)
}

func TestWorld(t *testing.T) {
	if role() == "" {
		mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
			t.Run("one node", func(t *testing.T) { requirePass(t, launch(t, m, 3), 3, m.Library, makeSyncDirectory(t)) })
			t.Run("nodes", func(t *testing.T) {
				cluster := mpitest.NewCluster(t, 2)
				requirePass(t, cluster.Command(deadline(t), m, []int{0, 1, 0}, os.Args[0], sameTest(t)...), 3, m.Library, makeSyncDirectory(t))
				_, sent := cluster.Traffic(1)
				require.Greater(t, sent, int64(1<<20))
			})
		})
		t.Run("standard ABI", func(t *testing.T) {
			m := standardABI(t)
			requirePass(t, launch(t, m, 3), 3, m.Library, makeSyncDirectory(t), libraryVariable+"="+m.Library)
		})
		t.Run("Open MPI over UCX", func(t *testing.T) {
			m := mpitest.Find(t, mpitest.OpenMPI5)
			requirePass(t, launch(t, m, 3), 3, m.Library, append(overUCX, makeSyncDirectory(t))...)
		})
		return
	}
	r := join(t, testConfig())
	library, err := filepath.EvalSymlinks(role())
	require.NoError(t, err)
	require.Equal(t, library, r.Capabilities().Path, "the launcher's own library")
	for _, step := range []struct {
		name string
		run  func(*testing.T, *rank)
	}{
		{"all gather", testAllGather},
		{"flushed frames need no sender", testFlushed},
		{"frames keep their order", testOrder},
		{"a sleeper blocks only its own frames", testSleeper},
		{"a stalled sender blocks only its own frames", testStalledSender},
		{"no allocation", testNoAllocation},
		{"zero-copy", testZeroCopy},
		{"native collectives", testNative},
		{"arithmetic", testArithmetic},
		{"concurrent use", testConcurrent},
		{"errors", testErrors},
	} {
		t.Run(step.name, func(t *testing.T) { step.run(t, r); r.barrier(t) })
	}
	for range 5 { // Close has to deal with frames that nobody takes
		r.send(t, r.next(), make([]byte, 40_000))
		r.send(t, r.next(), nil)
	}
}

// TestCloseBetweenRanksThatNeverCommunicated closes a world in which most pairs of ranks have never talked.
func TestCloseBetweenRanksThatNeverCommunicated(t *testing.T) {
	if role() != "" {
		r := join(t, Config{})
		time.Sleep(time.Duration(r.Rank()) * 10 * time.Millisecond)
		return
	}
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		placement := []int{0, 1, 2, 2, 0}
		requirePass(t, mpitest.NewCluster(t, 3).Command(deadline(t), m, placement, os.Args[0], sameTest(t)...), len(placement), "rank")
	})
}

var overUCX = []string{"OMPI_MCA_pml=ucx", "OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any"}

func testAllGather(t *testing.T, r *rank) {
	all, err := r.AllGather(r.ctx, []byte{byte(r.Rank()), 7})
	require.NoError(t, err)
	require.Equal(t, []byte{0, 7, 1, 7, 2, 7}, all)
	all, err = r.AllGather(r.ctx, nil)
	require.NoError(t, err)
	require.Empty(t, all)
}

func testFlushed(t *testing.T, r *rank) {
	lengths := []int{8, maxFrame, 0, 5000, maxFrame, 8}
	switch r.Rank() {
	case 1:
		for _, n := range lengths {
			r.send(t, 2, make([]byte, n))
		}
		r.pollUntil(t, r, r.Flushed)
		awaitOutsideMPI(t, "flushed frames arrived")
	case 2:
		for _, n := range lengths {
			require.Len(t, r.receive(t, 1), n)
		}
		writeMarkerFile(t, "flushed frames arrived")
	}
}

// makeNumberedFrame is the i-th frame between two ranks: of any length, mostly short.
func makeNumberedFrame(from, to, i int) []byte {
	random := rand.New(rand.NewPCG(uint64(from*100+to), uint64(i)))
	n := []int{0, 8, random.IntN(300), random.IntN(300), random.IntN(9000), random.IntN(maxFrame), maxFrame}[random.IntN(7)]
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, random.Uint64()), n/8+1)[:n]
}

func testOrder(t *testing.T, r *rank) {
	const count = 150
	for i := range r.frames.peers { // so that the numbers wrap
		r.frames.peers[i].sent -= count / 2
		r.frames.peers[i].deliveries -= count / 2
	}
	r.barrier(t)
	for i := range count {
		for to := range r.Size() {
			r.send(t, to, makeNumberedFrame(r.Rank(), to, i))
		}
	}
	for from := range r.Size() {
		for i := range count {
			require.True(t, bytes.Equal(makeNumberedFrame(from, r.Rank(), i), r.receive(t, from)), "frame %d from %d", i, from)
		}
	}
	r.pollUntil(t, r, r.Flushed)
}

// testSleeper has rank 1 in MPI but not taking frames, which is when unexpected messages pile up.
func testSleeper(t *testing.T, r *rank) {
	const others = 300
	accepted := 0
	switch r.Rank() {
	case 0:
		for i := range others {
			for hasSpace := r.Reserve(1, 8); hasSpace != nil && accepted < 10_000; hasSpace = r.Reserve(1, 8) {
				binary.LittleEndian.PutUint64(hasSpace, uint64(accepted))
				require.NoError(t, r.Commit(1))
				accepted++
			}
			r.send(t, 2, makeNumberedFrame(0, 2, i))
		}
		require.LessOrEqual(t, accepted, 2*window/frameCost+postedReceives)
		r.receive(t, 2)
	case 2:
		for i := range others {
			require.True(t, bytes.Equal(makeNumberedFrame(0, 2, i), r.receive(t, 0)))
		}
		r.send(t, 0, nil)
		r.pollUntil(t, r, r.Flushed)
	}
	all, err := r.AllGather(r.ctx, []byte{byte(accepted)})
	require.NoError(t, err)
	if r.Rank() == 1 {
		require.NotZero(t, all[0])
		for i := range uint64(all[0]) {
			require.Equal(t, i, binary.LittleEndian.Uint64(r.receive(t, 0)))
		}
	}
	r.pollUntil(t, r, r.Flushed)
}

// testStalledSender has rank 0 stop with a long frame half sent and short ones behind it.
func testStalledSender(t *testing.T, r *rank) {
	switch r.Rank() {
	case 0:
		r.send(t, 1, make([]byte, maxFrame))
		for range 3 {
			r.send(t, 1, nil)
		}
		writeMarkerFile(t, "stalled")
		awaitOutsideMPI(t, "passed")
	case 1:
		for range 50 {
			r.receive(t, 2)
		}
		writeMarkerFile(t, "passed")
		for _, n := range []int{maxFrame, 0, 0, 0} {
			require.Len(t, r.receive(t, 0), n)
		}
	case 2:
		awaitOutsideMPI(t, "stalled")
		for range 50 {
			r.send(t, 1, nil)
		}
	}
	r.pollUntil(t, r, r.Flushed)
}

// echo answers each frame from inside Deliver.
type echo struct {
	w              *World
	received, owed int
	reply          bool
}

func (e *echo) Deliver(peer int, _ []byte) bool {
	e.received++
	if e.reply {
		e.owed++
		e.pay(peer)
	}
	return false
}

func (e *echo) pay(peer int) {
	if e.owed > 0 && e.w.Reserve(peer, 8) != nil && e.w.Commit(peer) == nil {
		e.owed--
	}
}

func testNoAllocation(t *testing.T, r *rank) {
	if r.Rank() == 2 {
		awaitOutsideMPI(t, "counted")
		return
	}
	peer, memory := 1-r.Rank(), offHeap[byte](t, 2)
	e := &echo{w: r.World, reply: r.Rank() == 1}
	allocations := testing.AllocsPerRun(100, func() {
		expected := e.received + 1
		if !e.reply {
			e.owed++
		}
		r.pollUntil(t, e, func() bool { e.pay(peer); return e.received == expected && e.owed == 0 })
		in, err1 := r.StartRecv(peer, 0, pointer(memory), 1)
		out, err2 := r.StartSend(peer, 0, pointer(memory[1:]), 1)
		err3 := pollUntil(r.ctx, func() (bool, error) { return r.Test(in) })
		err4 := pollUntil(r.ctx, func() (bool, error) { return r.Test(out) })
		if err1 != nil || err2 != nil || err3 != nil || err4 != nil {
			t.Fatal(err1, err2, err3, err4)
		}
	})
	writeMarkerFile(t, "counted")
	// Under the race detector sync.Pool, which foreign calls use, drops items on purpose.
	if info, _ := debug.ReadBuildInfo(); !slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		require.Zero(t, allocations)
	}
}
