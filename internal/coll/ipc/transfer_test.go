package ipc

import (
	"errors"
	"fmt"
	"log"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

func must[T any](x T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return x
}

// rank is one of two on the same GPU.
type rank struct {
	*RegistrationCache
	*sim.Controls
	stream *device.Stream
	room   *shm.CommSegment
	waiter transport.Waiter
}

func twoRanks() (ranks [2]*rank, closeAll func() error) {
	machine := sim.New(sim.Config{MaxDelay: sim.NoDelay})
	for i, node := range must(shm.NewLocal(2)) {
		d := must(machine.Open(0))
		r := &rank{NewRegistrationCache(&gpu.GPU{Device: d}, node), sim.Control(d), must(d.NewStream()), must(node.OpenCommSegment(node.GetWorldOffset(), []int{0, 1})), transport.Waiter{}}
		r.waiter.AbortChecker, r.waiter.Policy, ranks[i] = r, new(wait.Policy), r
	}
	return ranks, func() (err error) {
		for _, r := range ranks {
			err = errors.Join(err, r.Close(), r.gpu.Close(), r.gpu.Device.Close(), r.room.Close(), r.node.Close())
		}
		return err
	}
}

func (*rank) Check([]int) error           { return nil }
func (*rank) DeferRelease(release func()) { release() }

func (r *rank) holding(text string) memory.Region {
	host, region := memory.Of([]byte(text)), must(memory.AllocDevice(r.stream, len(text)))
	must(0, memory.Copy(&region, &host))
	return region
}

func textOf(region memory.Region) string {
	host := memory.Of(make([]byte, region.Bytes))
	must(0, memory.Copy(&host, &region))
	return string(host.Host())
}

// broadcast is a rank's call to copy b from rank 0.
func broadcast(rank int, b memory.Region) *transport.Call {
	c := &transport.Call{Rank: rank, Size: 2, Dst: b, Flags: transport.OnDevice, All: transport.OnDevice}
	c.Signature = transport.Signature{Kind: transport.Broadcast, Type: reduceops.TypeUint8, ElemSize: 1, Count: b.Bytes}
	if rank == 0 {
		c.Src = b
	}
	return c
}

func ExampleTransfer() {
	ranks, closeAll := twoRanks()
	results := make(chan string)
	for i, text := range []string{"mapped", "......"} {
		go func() {
			var t Transfer
			r, b := ranks[i], ranks[i].holding(text)
			e, c := r.NewExecutable(), broadcast(i, b)
			must(e.Init(&r.waiter, r.room.NewTeam(0, nil), []int{0, 1}, c))
			t.Begin(e, r.room, c)
			must(0, t.RunOnHost(&r.waiter))
			e.Unacquire()
			t.Release()
			results <- textOf(b)
		}()
	}
	fmt.Println(<-results, <-results, closeAll())
	// Output: mapped mapped <nil>
}

// scripted is a group in which a function plays the peer.
type scripted func()

func (s scripted) ExchangeHeaders(*transport.Waiter, *transport.Call) (bool, error) {
	s()
	return true, nil
}
func (scripted) Run(*transport.Waiter, *transport.Call) error { return nil }

func TestAWordOutsideThePeersOwnIsRefused(t *testing.T) {
	ranks, closeAll := twoRanks()
	defer func() { require.NoError(t, closeAll()) }()
	r := ranks[0]
	for _, word := range []int{-2, shm.WordsPerRank - 1, math.MaxInt} {
		e := r.NewExecutable()
		_, err := e.Init(&r.waiter, scripted(func() {
			c, _ := e.getInfo(1)
			c.signal.word = word
		}), []int{0, 1}, broadcast(0, r.holding("text")))
		require.ErrorContains(t, err, "is out of range")
		e.Unacquire()
	}
}
