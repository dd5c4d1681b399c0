package bench

import (
	"fmt"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func choose(args ...string) ([]Cell, error) {
	s := Selection{
		Operations: []string{"AllReduce"}, Sizes: []string{"8"}, Modes: []string{Reused}, Verbs: []string{"do"},
		Memories: []string{"slice"}, Types: []string{"float32"},
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	s.AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	return s.Cells(2)
}

func mustChoose(t require.TestingT, args ...string) []Cell {
	cells, err := choose(args...)
	require.NoError(t, err)
	return cells
}

func sizesOf(cells []Cell) (sizes []int) {
	for _, k := range cells {
		sizes = append(sizes, k.Bytes)
	}
	return sizes
}

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, expected := range map[string][]int{
		"1200":            {1200},
		"16KiB, 1.5k,8 B": {8, 1536, 16384},
		"1,2,5,0":         {0, 4, 8},
		"8:64":            {8, 16, 32, 64},
		"1k - 5K":         {1024, 2048, 4096},
		"8..31":           {8, 16},
		"4:4000:10":       {4, 40, 400, 4000},
	} {
		require.Equal(t, expected, sizesOf(mustChoose(t, "-s", text)), text)
	}
	require.Subset(t, sizesOf(mustChoose(t, "-s", "Switches", "--type", "float64")),
		[]int{transport.SlotBytes - 8, transport.SlotBytes, transport.SlotBytes + 8, transport.SlotBytes/2 + 8})
}

func TestWordsAsPeopleTypeThem(t *testing.T) {
	for _, test := range []struct{ args, expected []string }{
		{[]string{"-o", "all_to_all-v, send,recv", "-m", "AllocHost"}, []string{"AllToAllV 8 B host reused", "PingPong 8 B host reused"}},
		{[]string{"-o", "barrier,copy", "--lane", "0,2"}, []string{"Barrier 0 B slice reused", "Barrier 0 B slice reused lane 2", "Copy 8 B slice reused"}},
		{[]string{"-o", "combine-value", "-s", "8:1k", "-m", "all", "--verb", "all"}, []string{"CombineValue 8 B slice reused float64"}},
		{[]string{"-o", "scan,recv-up-to,copy", "--prepared=both"}, []string{"Scan 8 B slice reused", "Scan 8 B slice reused prepared", "RecvUpTo 8 B slice reused", "Copy 8 B slice reused"}},
		{[]string{"--mode", "both", "--verb", "Start"}, []string{"AllReduce 8 B slice reused start", "AllReduce 8 B slice fresh start"}},
		{[]string{"-o", "barrier", "-s", "8:1M", "-m", "all", "--strided"}, []string{"Barrier 0 B slice reused"}},
		{[]string{"-o", "gather,alltoall", "--in-place=both"}, []string{"Gather 8 B slice reused", "Gather 8 B slice reused in-place", "AllToAll 8 B slice reused"}},
		{[]string{"--type", "bool,int8", "--operator", "max,xor", "--unaligned"},
			[]string{"AllReduce 8 B slice reused bool Xor unaligned", "AllReduce 8 B slice reused int8 Max unaligned", "AllReduce 8 B slice reused int8 Xor unaligned"}},
	} {
		require.Equal(t, fmt.Sprint(test.expected), fmt.Sprint(mustChoose(t, test.args...)))
	}
	require.Len(t, mustChoose(t, "-o", "all"), len(Operations)-len([]string{Copy, Combine, Download, Idle}))
	require.Len(t, mustChoose(t, "-o", "reductions"), 5)
	require.Len(t, mustChoose(t, "-o", "moves"), 11)
}

func TestBadSelectionsNameTheCause(t *testing.T) {
	for expected, args := range map[string][]string{
		`--ops has "Sum": it must be one of PingPong,`: {"-o", "Sum"},
		`--memory has "disk"`:                          {"-m", "disk"},
		`--mode has "stale"`:                           {"--mode", "stale"},
		`--lane: lane -1 is out of range`:              {"--lane", "0,-1"},
		`--verb is empty`:                              {"--verb", ""},
		`--sizes is empty`:                             {"-s", ""},
		`--sizes has "-8": it must be a size`:          {"-s", "-8"},
		`--sizes has "9999999T"`:                       {"-s", "9999999T"},
		`--sizes has "64:8": a range goes up`:          {"-s", "64:8"},
		`--sizes has "0:8"`:                            {"-s", "0:8"},
		`--sizes has "8:64:1"`:                         {"-s", "8:64:1"},
		`--strided is "rows"`:                          {"--strided=rows"},
		`the operator "Min" is not one of Sum, Prod`:   {"--type", "complex64", "--operator", "min"},
		`Combine needs contiguous host memory`:         {"-o", "Combine", "-m", "device"},
	} {
		_, err := choose(args...)
		require.ErrorContains(t, err, expected)
	}
}

func TestRangesGiveWholeElementsInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first, typ := rapid.IntRange(1, 1<<20).Draw(t, "first"), rapid.SampledFrom(conformance.Types).Draw(t, "type")
		last, factor := rapid.IntRange(first, 1<<52).Draw(t, "last"), rapid.IntRange(2, 1<<40).Draw(t, "factor")
		sizes, element := sizesOf(mustChoose(t, "--type", typ, "-s", fmt.Sprintf("%d:%d:%d", first, last, factor))), conformance.ElementSize(typ)
		require.IsIncreasing(t, sizes)
		require.GreaterOrEqual(t, sizes[0], first)
		require.Less(t, sizes[0], first+element)
		require.Less(t, sizes[len(sizes)-1], last+element)
		require.Greater(t, sizes[len(sizes)-1], last/factor)
	})
}
