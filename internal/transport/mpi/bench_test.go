//go:build !nompi

package mpi

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/reduceops"
)

// BenchmarkAgainstC logs microseconds per operation on two bound ranks, beside those of
// testdata/reference.c: the best batch of two interleaved runs. Run it with -benchtime=1x.
func BenchmarkAgainstC(b *testing.B) {
	if role() != "" {
		timeRank(b)
		return
	}
	for _, name := range mpitest.Names() {
		b.Run(name, func(b *testing.B) {
			m := mpitest.Find(b, name)
			reference := m.Compile(b, "testdata/reference.c")
			var cases []string
			best := map[string][2]float64{}
			record := func(side int, cmd *exec.Cmd) {
				cmd.Args = slices.Insert(cmd.Args, 1, "--bind-to", "core")
				cmd.Env = append(cmd.Env, roleVariable+"=rank")
				output, err := cmd.CombinedOutput()
				require.NoError(b, err, "%s", output)
				for line := range strings.Lines(string(output)) {
					var name string
					var micros float64
					if _, err := fmt.Sscan(line, &name, &micros); err != nil || strings.HasPrefix(name, "Benchmark") {
						continue
					}
					times, seen := best[name]
					if !seen {
						cases, times = append(cases, name), [2]float64{math.Inf(1), math.Inf(1)}
					}
					times[side] = min(times[side], micros)
					best[name] = times
				}
			}
			for range 2 {
				record(0, m.Command(b, deadline(b), 2, reference))
				record(1, m.Command(b, deadline(b), 2, os.Args[0], "-test.run=^$", "-test.bench=AgainstC", "-test.benchtime=1x"))
			}
			for _, name := range cases {
				b.Logf("%-18s C %8.2f  Go %8.2f", name, best[name][0], best[name][1])
			}
		})
	}
}

// sink copies frames to the end of a Go slice.
type sink struct{ data []byte }

func (s *sink) Deliver(_ int, frame []byte) bool {
	s.data = append(s.data, frame...)
	return len(frame) > 8
}

func timeRank(b *testing.B) {
	const longest = 4 << 20
	r := join(b, Config{})
	peer, slice, s := 1-r.Rank(), bytes.Repeat([]byte{0x3f}, longest), &sink{make([]byte, 0, longest)}
	in, out := offHeap[byte](b, longest), offHeap[byte](b, longest)
	copy(out, slice)
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	poll := func() { _, err := r.Poll(s); must(err) }
	send := func(n int) {
		for rest := slice[:n]; len(rest) > 0; {
			if hasSpace := r.Reserve(peer, min(len(rest), maxFrame)); hasSpace == nil {
				poll()
			} else {
				rest = rest[copy(hasSpace, rest):]
				must(r.Commit(peer))
			}
		}
	}
	receive := func(n int) {
		for len(s.data) < n {
			poll()
		}
		s.data = s.data[:copy(s.data, s.data[n:])]
	}
	finish := func(t link.Transfer, err error) {
		for done := false; !done; done, err = r.Test(t) {
			must(err)
		}
	}
	measure := func(name string, n int, f func(n int)) {
		rounds, best := 20_000_000/(n+4000)+4, math.Inf(1)
		for range 9 {
			r.barrier(b)
			start := time.Now()
			for range rounds {
				f(n)
			}
			for !r.Flushed() {
				poll()
			}
			best = min(best, time.Since(start).Seconds()/float64(rounds))
		}
		if r.Rank() == 0 {
			fmt.Printf("\n%s-%d %f\n", name, n, best*1e6)
		}
	}
	turns := [2]func(int){send, receive}
	measure("exchange", 8, func(n int) { send(n); receive(n) })
	measure("roundtrip", 8, func(n int) { turns[r.Rank()](n); turns[peer](n) })
	measure("stream", longest, turns[r.Rank()])
	measure("zero-copy", longest, func(n int) {
		if r.Rank() == 0 {
			finish(r.StartSend(peer, 0, pointer(out), n))
		} else {
			finish(r.StartRecv(peer, 0, pointer(in), n))
		}
	})
	for _, n := range []int{8, 256 << 10, longest} {
		measure("allreduce", n, func(n int) {
			finish(r.StartAllReduce(pointer(in), pointer(out), n/4, reduceops.TypeFloat32, reduceops.OpSum))
		})
	}
}
