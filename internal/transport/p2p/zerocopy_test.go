package p2p_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// slowSender is a rank's network link, whose transfers end only once the sender has aborted.
type slowSender struct {
	*shm.Node
	transport.AbortChecker
	sends                       bool
	started, aborted, delivered *atomic.Bool
	ctx                         context.Context
}

func (s slowSender) StartSend(_, _ int, _ unsafe.Pointer, _ int) (link.Transfer, error) {
	s.started.Store(true)
	return 0, nil
}

func (slowSender) StartEmptySend(_, _, _ int) (link.Transfer, error) { return 0, nil }

func (slowSender) StartRecv(_, _ int, _ unsafe.Pointer, _ int) (link.Transfer, error) { return 0, nil }

func (s slowSender) Test(link.Transfer) (bool, error) {
	if !s.sends && s.aborted.Load() {
		s.delivered.Store(true)
	}
	return s.delivered.Load(), nil
}

var errAborted = errors.New("aborted")

func (s slowSender) Check([]int) error {
	if s.sends && s.started.Load() || s.delivered.Load() {
		return errAborted
	}
	return s.ctx.Err()
}

// The sender may have overwritten its buffer by the time that the bytes arrive.
func TestAZeroCopyReceiveFailsIfItsSenderHas(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	nodes, err := shm.NewLocal(2)
	require.NoError(t, err)
	var started, aborted, delivered atomic.Bool
	var ranks sync.WaitGroup
	for rank, node := range nodes {
		defer node.Close()
		data, err := memory.AllocHost(1 << 20)
		require.NoError(t, err)
		defer data.Mem.Free()
		netLink := slowSender{Node: node, sends: rank == 0, started: &started, aborted: &aborted, delivered: &delivered, ctx: ctx}
		engine := p2p.New(p2p.Config{Rank: rank, Size: 2, Near: node, Far: netLink, AllFar: true, MaxUnmatched: 1 << 20})
		defer engine.Close()
		ranks.Go(func() {
			channel := p2p.Channel{Engine: engine, Ranks: []int{0, 1}}
			err := channel.Exchange(&transport.Waiter{AbortChecker: netLink, Policy: &node.Policy}, []transport.Part{{Peer: 1 - rank, Send: netLink.sends, Data: data}})
			assert.ErrorIs(t, err, errAborted, "rank %d", rank)
			aborted.Store(true)
		})
	}
	ranks.Wait()
	assert.True(t, delivered.Load())
}
