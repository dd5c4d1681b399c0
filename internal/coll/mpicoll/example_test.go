package mpicoll_test

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/coll/mpicoll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

// printingStub is a stub for MPI, and for the team that runs everything else.
type printingStub struct {
	mpicoll.Engine
	transport.Team
	neverCompletes bool
}

func (printingStub) StartAllReduce(_, _ unsafe.Pointer, count int, t reduceops.Type, op reduceops.Operator) (link.Transfer, error) {
	fmt.Println("MPI:", op, "of", count, t)
	return 7, nil
}

func (p printingStub) Test(link.Transfer) (bool, error) { return !p.neverCompletes, nil }

func (printingStub) Run(_ *transport.Waiter, c *transport.Call) error {
	fmt.Println("p2pcoll:", c.Signature)
	return nil
}

func (printingStub) ExchangeHeaders(*transport.Waiter, *transport.Call) (bool, error) {
	fmt.Println("p2pcoll: header exchange")
	return true, nil
}

type expiredChecker struct{ transport.AbortChecker }

func (expiredChecker) Check([]int) error { return context.DeadlineExceeded }

// Only device memory goes to MPI's own reduction. One that exceeds its deadline goes to Abandon,
// since MPI cannot cancel it.
func ExampleTeam() {
	team := mpicoll.Team{Team: printingStub{}, Engine: printingStub{}, Poll: func() {}, Abandon: func(_ uint64, t link.Transfer) { fmt.Println("abandoned", t) }}
	w, x := &transport.Waiter{AbortChecker: expiredChecker{}, Policy: new(wait.Policy)}, memory.Of(make([]float32, 8))
	c := &transport.Call{
		Signature: transport.Signature{Kind: transport.AllReduce, Count: 8, ElemSize: 4, Type: reduceops.TypeFloat32, Operator: reduceops.OpSum},
		Src:       x, Dst: x,
	}
	for _, c.All = range []transport.Flags{transport.OnHost, transport.OnDevice} {
		fmt.Println(team.Run(w, c))
	}
	team.Engine = printingStub{neverCompletes: true}
	fmt.Println(team.Run(w, c))
	// Output:
	// p2pcoll: AllReduce of 8 float32 with Sum
	// <nil>
	// MPI: Sum of 8 float32
	// p2pcoll: header exchange
	// <nil>
	// MPI: Sum of 8 float32
	// abandoned 7
	// context deadline exceeded
}
