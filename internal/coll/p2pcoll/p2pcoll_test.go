package p2pcoll

import (
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/testing/transporttest"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Floats show any order of operands other than the ranks', and 16-bit ones a second rounding.
var (
	sum      = transporttest.ElementOf("float32 sum", reduceops.Sum, (*rand.Rand).Float32)
	elements = []transporttest.Element{
		sum, transporttest.Affine,
		transporttest.ElementOf("float64 mean", reduceops.Avg, (*rand.Rand).Float64),
		transporttest.ElementOf("bfloat16 sum", reduceops.Sum, func(rng *rand.Rand) reduceops.BFloat16 { return reduceops.NewBFloat16(rng.Float32()) }),
	}
)

// world is ranks on a network, with each rank's traffic counters.
type world struct {
	network                 transporttest.Network
	ranks                   []int
	scratch                 Scratch
	rounds, messages, bytes []int
}

func newWorld(t interface{ Cleanup(func()) }, size int) *world {
	w := &world{rounds: make([]int, size), messages: make([]int, size), bytes: make([]int, size)}
	for rank := range size {
		w.ranks = append(w.ranks, rank)
	}
	w.network.Sent = func(from, to, bytes int) {
		w.messages[from]++
		w.messages[to]++
		w.bytes[from] += bytes
	}
	t.Cleanup(func() { _ = w.scratch.Close() })
	return w
}

type countingExchanger struct {
	transport.Exchanger
	rounds *int
}

func (c countingExchanger) Exchange(w *transport.Waiter, parts []transport.Part) error {
	*c.rounds++
	return c.Exchanger.Exchange(w, parts)
}

func (w *world) newTeam(rank int) transport.Team {
	return &Team{Exchanger: countingExchanger{w.network.Exchanger("", rank, w.ranks), &w.rounds[rank]}, Ranks: w.ranks, Scratch: &w.scratch}
}

func (w *world) check(t require.TestingT, k transporttest.Collective) {
	require.NoError(t, k.Check(&w.network, len(w.ranks), w.newTeam))
}

func listKinds() (all []transport.Kind) {
	for kind := transport.Broadcast; kind.Collective(); kind++ {
		all = append(all, kind)
	}
	return all
}

func TestAnyCollectiveMatchesTheOracle(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(1, 20).Draw(t, "ranks")
		k := transporttest.Collective{
			Kind: rapid.SampledFrom(listKinds()).Draw(t, "kind"), Element: rapid.SampledFrom(elements).Draw(t, "element"),
			Root: rapid.IntRange(0, size-1).Draw(t, "root"), Strided: rapid.Bool().Draw(t, "strided"), InPlace: rapid.Bool().Draw(t, "in place"),
		}
		limit := 2 * transport.InlineBytes / k.Element.Size
		if shape := k.Kind.Shape(); shape.SrcSplit || shape.DstSplit {
			limit /= size
		}
		k.Count = rapid.IntRange(0, 16).Draw(t, "sixteenths")*limit/16 + rapid.IntRange(0, 40).Draw(t, "more")
		newWorld(t, size).check(t, k)
	})
}

func TestBothSidesOfEveryAlgorithmThreshold(t *testing.T) {
	for _, size := range []int{1, 2, 3, 4, 7} {
		w := newWorld(t, size)
		for i, kind := range listKinds() {
			element := elements[(i+size)%len(elements)]
			c := transport.Call{Signature: transport.Signature{Kind: kind, ElemSize: uint32(element.Size)}, Size: size}
			before := inlineAllGather
			for c.Count = 1; before != notInline; c.Count++ {
				if now := selectInlineAlgorithm(&c); c.Count == 1 || now != before {
					before = now
					w.check(t, transporttest.Collective{Kind: kind, Element: element, Count: c.Count - 1, Root: size - 1, InPlace: true})
					w.check(t, transporttest.Collective{Kind: kind, Element: element, Count: c.Count, Root: size / 2, Strided: true})
				}
			}
		}
	}
}

func TestReductionsOfSeveralWindows(t *testing.T) {
	for i, kind := range []transport.Kind{transport.Reduce, transport.AllReduce, transport.ReduceScatter, transport.Scan, transport.ExclusiveScan} {
		for size := 2; size <= 3; size++ {
			element := elements[(i+size)%2]
			newWorld(t, size).check(t, transporttest.Collective{
				Kind: kind, Element: element, Count: transport.ScratchBytes/element.Size + 99, Root: 1, InPlace: true, Strided: size == 3,
			})
		}
	}
}

func TestElementsLargerThanAWindow(t *testing.T) {
	type huge [transport.ScratchBytes/16 + 1]uint64
	element := transporttest.ElementOf("huge", reduceops.Func(func(acc, next []huge) {
		for i := range acc {
			acc[i][0], acc[i][len(huge{})-1] = acc[i][0]*3+next[i][0], next[i][1]
		}
	}), func(rng *rand.Rand) huge { return huge{rng.Uint64(), rng.Uint64()} })
	newWorld(t, 3).check(t, transporttest.Collective{Kind: transport.AllReduce, Element: element, Count: 4})
}

func TestSmallCollectivesAreLogarithmic(t *testing.T) {
	size := 1024
	if testing.Short() {
		size = 128
	}
	log := bits.Len(uint(size - 1))
	check := func(size int, kind transport.Kind, count int) {
		w := newWorld(t, size)
		w.check(t, transporttest.Collective{Kind: kind, Element: sum, Count: count, Root: 5})
		require.LessOrEqual(t, slices.Max(w.rounds), 2*log+2, "rounds of %v of %d", kind, count)
		require.Equal(t, 2*slices.Max(w.rounds), slices.Max(w.messages), "one message each way in a round of %v of %d", kind, count)
	}
	for _, count := range []int{2, 256} {
		check(size, transport.AllReduce, count)
	}
	size, log = size/8-1, log-3
	for _, kind := range listKinds() {
		if shape := kind.Shape(); shape.SrcSplit || shape.DstSplit {
			check(size, kind, 4)
		} else {
			check(size, kind, 1000)
		}
	}
}

func TestLargeCollectivesSendNearMinimalBytes(t *testing.T) {
	const size, bytes = 12, 256 << 10
	for kind, limit := range map[transport.Kind]float64{
		transport.Broadcast: 1, transport.Reduce: 1, transport.AllReduce: 2, transport.Scan: 2, transport.ExclusiveScan: 2,
		transport.Scatter: 1, transport.Gather: 1. / size, transport.AllGather: 1, transport.AllToAll: 1, transport.ReduceScatter: 1,
	} {
		k := transporttest.Collective{Kind: kind, Element: sum, Count: bytes / sum.Size}
		if shape := kind.Shape(); shape.SrcSplit || shape.DstSplit {
			k.Count /= size
		}
		w := newWorld(t, size)
		w.check(t, k)
		require.LessOrEqual(t, float64(slices.Max(w.bytes)), 1.02*limit*bytes, "%v", kind)
	}
}

// loopbackExchanger counts one rank's part in a schedule, which depends on no data. Peers' headers echo its own.
type loopbackExchanger struct{ sent int }

func (l *loopbackExchanger) Exchange(_ *transport.Waiter, parts []transport.Part) error {
	for i, part := range parts {
		if part.Send {
			l.sent += part.Data.Bytes
		} else if part.UpTo {
			parts[i].Data.Narrow(0, copy(part.Data.Host(), parts[0].Data.Host()))
		}
	}
	return nil
}

func TestLargeAllReduceOn1024Ranks(t *testing.T) {
	const size = 1024
	w := newWorld(t, size)
	for _, bytes := range []int{getMaxPayloadBytes(size) + 4, 5 << 20} {
		calls, _ := transporttest.Collective{Kind: transport.AllReduce, Element: sum, Count: bytes / sum.Size}.Calls(1)
		for _, rank := range []int{0, 1, size / 2, size - 1} {
			c, loopback := calls[0], new(loopbackExchanger)
			c.Rank, c.Size = rank, size
			require.NoError(t, transport.Do(&Team{Exchanger: loopback, Ranks: w.ranks, Scratch: &w.scratch}, new(transport.Waiter), &c))
			require.LessOrEqual(t, float64(loopback.sent), 2.1*float64(bytes), "rank %d, %d bytes", rank, bytes)
			require.Greater(t, loopback.sent, bytes/2)
		}
	}
	if testenv.IsLong() { // all ranks at once, with their results
		const bytes = 320 << 10
		w.check(t, transporttest.Collective{Kind: transport.AllReduce, Element: sum, Count: bytes / sum.Size, InPlace: true})
		require.LessOrEqual(t, float64(slices.Max(w.bytes)), 2.1*bytes)
	}
}

func TestNoRankCompletesOnAMismatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(2, 12).Draw(t, "ranks")
		draw := func() []transport.Call {
			k := transporttest.Collective{Kind: rapid.SampledFrom(listKinds()).Draw(t, "kind"), Element: sum, Count: rapid.SampledFrom([]int{0, 1, 500, 2500}).Draw(t, "count")}
			calls, _ := k.Calls(size)
			return calls
		}
		calls, mismatchedRank := draw(), rapid.IntRange(0, size-1).Draw(t, "mismatched rank")
		if calls[mismatchedRank] = draw()[mismatchedRank]; calls[mismatchedRank].Signature == calls[(mismatchedRank+1)%size].Signature {
			calls[mismatchedRank].Root++
		}
		w, finished := newWorld(t, size), make([]bool, size)
		err := w.network.Run(size, func(rank int, waiter *transport.Waiter) error {
			_, err := w.newTeam(rank).ExchangeHeaders(waiter, &calls[rank])
			finished[rank] = err == nil
			return err
		})
		var mismatch *transport.Mismatch
		require.ErrorAs(t, err, &mismatch)
		require.Contains(t, mismatch.Ranks, mismatchedRank)
		require.NotContains(t, finished, true)
	})
}

func TestDeviceMemoryOnOneRankDisablesInlinePayloads(t *testing.T) {
	const size = 6
	for _, kind := range listKinds() {
		for _, count := range []int{3, 2000} {
			k := transporttest.Collective{Kind: kind, Element: sum, Count: count, InPlace: true}
			calls, verify := k.Calls(size)
			calls[int(kind)%size].Flags |= transport.OnDevice
			w := newWorld(t, size)
			require.NoError(t, w.network.Run(size, func(rank int, waiter *transport.Waiter) error {
				c, team := &calls[rank], w.newTeam(rank)
				if done, err := team.ExchangeHeaders(waiter, c); done || err != nil || c.All&transport.OnDevice == 0 {
					t.Errorf("%v on rank %d: done %v, flags %b, error %v", kind, rank, done, c.All, err)
				}
				c.Flags &^= transport.OnDevice
				return team.Run(waiter, c)
			}))
			require.NoError(t, verify(), "%v of %d", kind, count)
		}
	}
}
