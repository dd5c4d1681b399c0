package p2pcoll_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/testing/transporttest"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// A small scan of five ranks takes three rounds of one message per rank.
func ExampleTeam() {
	var scratch p2pcoll.Scratch
	defer scratch.Close()
	ranks, values, messages := []int{0, 1, 2, 3, 4}, []int32{1, 2, 3, 4, 5}, 0
	network := transporttest.Network{Sent: func(_, _, _ int) { messages++ }}
	err := network.Run(len(ranks), func(rank int, w *transport.Waiter) error {
		team := &p2pcoll.Team{Exchanger: network.Exchanger("world", rank, ranks), Ranks: ranks, Scratch: &scratch}
		value := memory.Of(values[rank : rank+1])
		return transport.Do(team, w, &transport.Call{
			Signature: transport.Signature{Kind: transport.Scan, Count: 1, ElemSize: 4, Type: reduceops.TypeInt32, Operator: reduceops.OpSum},
			Reduction: reduceops.Builtin(reduceops.TypeInt32, reduceops.OpSum),
			Rank:      rank, Size: len(ranks), Src: value, Dst: value,
		})
	})
	fmt.Println(values, messages, err)
	// Output: [1 3 6 10 15] 15 <nil>
}
