package ipc_test

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// noticeboard is a group of two that waits for nobody: a rank gets the other's last card, or its own.
type noticeboard struct{ cards [2][]byte }

func (b *noticeboard) ExchangeHeaders(_ *transport.Waiter, c *transport.Call) (bool, error) {
	c.All = c.Flags
	if n := c.BlockBytes(); n > 0 {
		b.cards[c.Rank] = append([]byte(nil), c.Src.Host()...)
		copy(c.Dst.Host()[(1-c.Rank)*n:][:n], append(b.cards[1-c.Rank], b.cards[c.Rank]...))
	}
	return true, nil
}

func (*noticeboard) Run(*transport.Waiter, *transport.Call) error { return nil }
func (*noticeboard) Check([]int) error                            { return nil }
func (*noticeboard) DeferRelease(release func())                  { release() }

// FuzzCards flips bits in a peer's handles, offsets, lengths and layouts. The simulation faults on any
// access outside an allocation, so whatever is not refused must run without an error.
func FuzzCards(f *testing.F) {
	f.Add(uint16(0), []byte(nil))
	for at := uint16(0); at < 288; at += 4 {
		f.Add(at, []byte{8})
		f.Add(at, []byte{0xff, 0xff, 0xff, 0xff})
	}
	defer slog.SetLogLoggerLevel(slog.SetLogLoggerLevel(slog.LevelError))
	sum, err := reduceops.Sum[int32]().Reduction()
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, at uint16, flips []byte) {
		nodes, err := shm.NewLocal(2)
		require.NoError(t, err)
		machine, board, ranks := sim.New(sim.Config{MaxDelay: sim.NoDelay}), new(noticeboard), []int{0, 1}
		for _, rank := range []int{1, 0} {
			dev, err := machine.Open(rank)
			require.NoError(t, err)
			s, streamErr := dev.NewStream()
			room, roomErr := nodes[rank].OpenCommSegment(nodes[rank].GetWorldOffset(), ranks)
			data, err := memory.AllocDevice(s, 4000)
			require.NoError(t, errors.Join(streamErr, roomErr, err))
			g := &gpu.GPU{Device: dev}
			cache := ipc.NewRegistrationCache(g, nodes[rank])
			e := cache.NewExecutable()
			defer func() {
				e.Unacquire()
				require.NoError(t, errors.Join(cache.Close(), g.Close(), data.Mem.Free(), dev.Close(), room.Close(), nodes[rank].Close()))
			}()
			c := &transport.Call{
				Signature: transport.Signature{Kind: transport.AllReduce, Count: 1000, ElemSize: 4, Type: sum.Type, Operator: sum.Operator},
				Reduction: sum, Rank: rank, Size: 2, Src: data, Dst: data, Flags: transport.OnDevice, All: transport.OnDevice,
			}
			for i, flip := range flips {
				if card := board.cards[1]; card != nil {
					card[(int(at)+i)%len(card)] ^= flip
				}
			}
			w := &transport.Waiter{AbortChecker: board, Policy: &nodes[rank].Policy}
			mapped, err := e.Init(w, board, ranks, c)
			if refused := err != nil || !mapped; rank == 0 && (!refused || len(flips) == 0) {
				require.False(t, refused)
				var transfer ipc.Transfer
				transfer.Begin(e, room, c)
				defer transfer.Release()
				require.NoError(t, transfer.RunWithBarriers(w, board))
			}
		}
	})
}
