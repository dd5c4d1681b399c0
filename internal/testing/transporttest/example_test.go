package transporttest_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/testing/transporttest"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Two ranks that each send before they receive would work only as long as messages are buffered.
func ExampleNetwork() {
	var network transporttest.Network
	fmt.Println(network.Run(2, func(rank int, w *transport.Waiter) error {
		send := transport.Part{Peer: 1 - rank, Send: true, Data: memory.Of([]int{rank})}
		return network.Exchanger("world", rank, []int{0, 1}).Exchange(w, []transport.Part{send})
	}))
	// Output: every rank that is left is waiting
}
