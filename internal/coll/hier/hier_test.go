package hier

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/testing/transporttest"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// drawInteger draws numbers whose sums are exact in float32, but not in 16 bits.
func drawInteger(rng *rand.Rand) float32 { return float32(rng.IntN(2048)) }

var (
	sum = transporttest.ElementOf("float32 sum", reduceops.Sum, drawInteger)
	// exact elements give the same bits however nodes group them.
	exact = []transporttest.Element{
		sum, transporttest.Affine,
		transporttest.ElementOf("float32 mean", reduceops.Avg, drawInteger),
		transporttest.ElementOf("complex128 mean", reduceops.Avg, func(rng *rand.Rand) complex128 { return complex(float64(drawInteger(rng)), 3) }),
		transporttest.ElementOf("float16 sum", reduceops.Sum, func(rng *rand.Rand) reduceops.Float16 { return reduceops.NewFloat16(drawInteger(rng)) }),
		transporttest.ElementOf("float16 max", reduceops.Max, func(rng *rand.Rand) reduceops.Float16 { return reduceops.NewFloat16(drawInteger(rng)) }),
		transporttest.ElementOf("bfloat16 mean", reduceops.Avg, func(rng *rand.Rand) reduceops.BFloat16 { return reduceops.NewBFloat16(drawInteger(rng)) }),
	}
	rounding = transporttest.ElementOf("float32 sum that rounds", reduceops.Sum, (*rand.Rand).Float32)
)

// cluster is hierarchical teams that use messages inside nodes too.
type cluster struct {
	network      transporttest.Network
	scratch      p2pcoll.Scratch
	ranks        []int
	locations    []RankLocation
	members      [][]int // by node
	egressBytes  []int   // the bytes that have left each node
	reproducible bool
}

func newCluster(t interface{ Cleanup(func()) }, hosts ...int) *cluster {
	c := buildCluster(hosts...)
	t.Cleanup(func() { _ = c.scratch.Close() })
	return c
}

// location puts rank r on hosts[r].
func buildCluster(hosts ...int) *cluster {
	c, nodes := new(cluster), map[int]int{}
	for rank, host := range hosts {
		if _, ok := nodes[host]; !ok {
			nodes[host], c.members, c.egressBytes = len(nodes), append(c.members, nil), append(c.egressBytes, 0)
		}
		node := nodes[host]
		c.ranks, c.locations = append(c.ranks, rank), append(c.locations, RankLocation{node, len(c.members[node])})
		c.members[node] = append(c.members[node], rank)
	}
	c.network.Sent = func(from, to, bytes int) {
		if node := c.locations[from].Node; node != c.locations[to].Node {
			c.egressBytes[node] += bytes
		}
	}
	return c
}

func (c *cluster) newTeam(rank int) transport.Team {
	connect := func(channel string, ranks []int) transport.Team {
		return &p2pcoll.Team{Exchanger: c.network.Exchanger(channel, rank, ranks), Ranks: ranks, Scratch: &c.scratch}
	}
	return New(Config{
		Ranks: c.ranks, Places: c.locations, Rank: rank, Node: connect("node", c.members[c.locations[rank].Node]), Flat: connect("flat", c.ranks),
		Across: func(ranks []int) transport.Team { return connect("across", ranks) }, Scratch: &c.scratch, Reproducible: &c.reproducible,
	})
}

func (c *cluster) check(t require.TestingT, k transporttest.Collective) {
	require.NoError(t, k.Check(&c.network, len(c.ranks), c.newTeam))
}

func drawCase(t *rapid.T, elements ...transporttest.Element) (*cluster, transporttest.Collective) {
	hosts := rapid.SliceOfN(rapid.IntRange(0, 3), 2, 9).Draw(t, "hosts")
	if rapid.Bool().Draw(t, "in blocks") {
		slices.Sort(hosts)
	}
	rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
	kinds := []transport.Kind{transport.Broadcast + transport.Kind(rng.IntN(14)), transport.Reduce + transport.Kind(rng.IntN(5)), transport.Broadcast}
	k := transporttest.Collective{
		Kind: kinds[rng.IntN(7)/3], Element: elements[rng.IntN(len(elements))],
		Root: rng.IntN(len(hosts)), Strided: rng.IntN(2) == 0, InPlace: rng.IntN(2) == 0,
	}
	k.Count = max([]int{0, 50, maxInlineBytes, maxInlineBytes, 5000, transport.InlineBytes / 3}[rng.IntN(6)]/k.Element.Size+rng.IntN(3)-1, 0)
	return newCluster(t, hosts...), k
}

func TestAnyPlacementMatchesTheOracle(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, k := drawCase(t, exact...)
		c.check(t, k)
	})
}

func TestReproducibleKeepsRankOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, k := drawCase(t, rounding)
		c.reproducible = true
		c.check(t, k)
	})
}

func TestReductionsLeaveANodeOnce(t *testing.T) {
	const bytes = 48 << 10
	for kind := transport.Reduce; kind <= transport.ExclusiveScan; kind++ {
		for i, element := range exact {
			k := transporttest.Collective{Kind: kind, Element: element, Count: bytes / element.Size, Root: 5, InPlace: i%2 == 0, Strided: i%3 == 0}
			c, limit := newCluster(t, 0, 0, 0, 0, 1, 1, 1, 1), 1.05*bytes
			call := transport.Call{Signature: transport.Signature{Type: element.Reduction.Type, Operator: element.Reduction.Operator}}
			switch associates := p2pcoll.Associates(&call); {
			case !associates && kind.Shape().Prefix:
				continue
			case !associates && element.Size == 2:
				limit *= 2 // they cross as float32
			}
			if kind == transport.ReduceScatter {
				k.Count /= len(c.ranks)
			}
			c.check(t, k)
			require.LessOrEqual(t, float64(slices.Max(c.egressBytes)), limit, "%v of %v", kind, element)
		}
	}
}

func TestBroadcastLeavesANodeOnce(t *testing.T) {
	const bytes = 96 << 10
	c := newCluster(t, 0, 1, 2, 0, 1, 2, 0, 1)
	c.check(t, transporttest.Collective{Kind: transport.Broadcast, Element: sum, Count: bytes / sum.Size, Root: 4})
	require.LessOrEqual(t, float64(slices.Max(c.egressBytes)), 1.05*bytes)
}

func TestSeveralWindows(t *testing.T) {
	for kind := transport.Reduce; kind <= transport.ExclusiveScan; kind++ {
		element := exact[[]int{4, 6, 0, 1, 1}[kind-transport.Reduce]]
		count := transport.ScratchBytes/max(element.Size, 4) + 77
		newCluster(t, 0, 1, 1).check(t, transporttest.Collective{Kind: kind, Element: element, Count: count, Root: 2, InPlace: true, Strided: true})
	}
}

func TestDeviceFlagReachesEveryRank(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, k := drawCase(t, sum)
		calls, _ := k.Calls(len(c.ranks))
		calls[rapid.IntRange(0, len(calls)-1).Draw(t, "on a device")].Flags = transport.OnDevice
		require.NoError(t, c.network.Run(len(calls), func(rank int, w *transport.Waiter) error {
			done, err := c.newTeam(rank).ExchangeHeaders(w, &calls[rank])
			if err == nil && (done != (k.Count == 0) || calls[rank].All&transport.OnDevice == 0) {
				err = fmt.Errorf("%+v is done: %v, with flags %b", k, done, calls[rank].All)
			}
			return err
		}))
	})
}

func TestNoRankCompletesOnAMismatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, k := drawCase(t, sum)
		calls, _ := k.Calls(len(c.ranks))
		mismatchedRank := rapid.IntRange(0, len(calls)-1).Draw(t, "mismatched rank")
		k.Count++
		others, _ := k.Calls(len(c.ranks))
		calls[mismatchedRank] = others[mismatchedRank]
		finished := make([]bool, len(calls))
		require.ErrorIs(t, c.network.Run(len(calls), func(rank int, w *transport.Waiter) error {
			_, err := c.newTeam(rank).ExchangeHeaders(w, &calls[rank])
			finished[rank] = err == nil
			return err
		}), transport.ErrMismatch)
		require.NotContains(t, finished, true)
	})
}

// Eight ranks on two nodes sum 64 KiB, and each node sends that much once.
func ExampleTeam() {
	c := buildCluster(0, 1, 0, 1, 0, 1, 0, 1)
	defer c.scratch.Close()
	err := transporttest.Collective{Kind: transport.AllReduce, Element: sum, Count: 16 << 10}.Check(&c.network, 8, c.newTeam)
	fmt.Println(c.egressBytes[0]>>10, c.egressBytes[1]>>10, err)
	// Output: 64 64 <nil>
}
