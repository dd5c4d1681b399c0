package coll_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func ExampleChoose() {
	caps := &transport.Capabilities{Name: "shm", Maps: true}
	caps.Refuse(transport.Reductions, "the user said so")
	for _, kind := range []transport.Kind{transport.Broadcast, transport.AllReduce} {
		choice := coll.Choose(coll.Query{Signature: transport.Signature{Kind: kind}, Size: 2, Flags: transport.OnDevice, Caps: caps})
		fmt.Println(kind, choice.Name, choice.Route, "-", choice.Why)
	}
	// Output:
	// Broadcast ipc direct - ranks map each other's device memory
	// AllReduce staged staged - NO_GPU_REDUCE_OPS: the user said so
}
