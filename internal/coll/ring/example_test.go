package ring_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/coll/ring"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// The root of a Broadcast runs twice before the other rank runs at all.
func ExampleRings() {
	values := [2][]int64{{0}, {0}}
	var rings [2]*ring.Rings
	var shared memory.Region
	for rank := range rings {
		c := &transport.Call{Rank: rank, Size: 2, Src: memory.Of(values[rank]), Dst: memory.Of(values[rank])}
		c.Signature = transport.Signature{Kind: transport.Broadcast, Count: 1, ElemSize: 8}
		layout := ring.NewLayout(c)
		if rank == 0 {
			shared = memory.Of(make([]uint64, layout.Bytes()/8))
		}
		rings[rank] = ring.New(layout, shared.Host(), c, []int{0, 1})
	}
	for _, rank := range []int{0, 0, 1, 1, 1} {
		values[0][0] += 10
		rings[rank].Start()
		done, _ := rings[rank].Progress()
		fmt.Println("rank", rank, done, values[rank], rings[rank].AppendAwaited(nil))
	}
	// Output:
	// rank 0 true [10] []
	// rank 0 true [20] []
	// rank 1 true [10] []
	// rank 1 true [20] []
	// rank 1 false [20] [0]
}
