package p2p_test

import (
	"context"
	"strconv"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// network completes one zero-copy transfer in each step, and counts the calls that its links get.
type network struct {
	sentIDs                  []int
	completedCount           int
	completions              map[link.Transfer]bool
	callCount, transferCount int
}

func (n *network) step() {
	if n.completedCount < len(n.sentIDs) {
		id := link.Transfer(n.sentIDs[n.completedCount])
		n.completions[id] = true
		n.completions[link.MaxTransferID+link.Transfer(n.completedCount)] = true
		n.completedCount++
	}
}

type countingLink struct {
	*shm.Node
	*network
}

func (l countingLink) Reserve(peer, n int) []byte {
	l.callCount++
	return l.Node.Reserve(peer, n)
}

func (l countingLink) StartSend(_, id int, _ unsafe.Pointer, _ int) (link.Transfer, error) {
	l.sentIDs = append(l.sentIDs, id)
	return link.Transfer(link.MaxTransferID + len(l.sentIDs) - 1), nil
}

func (l countingLink) StartEmptySend(peer, id, _ int) (link.Transfer, error) {
	return l.StartSend(peer, id, nil, 0)
}

func (l countingLink) StartRecv(_, id int, _ unsafe.Pointer, _ int) (link.Transfer, error) {
	l.transferCount++
	return link.Transfer(id), nil
}

func (l countingLink) Test(t link.Transfer) (bool, error) {
	l.callCount++
	defer delete(l.completions, t)
	return l.completions[t], nil
}

type contextChecker struct {
	transport.AbortChecker
	ctx context.Context
}

func (c contextChecker) Check([]int) error { return c.ctx.Err() }

// exchangeOutstanding posts messageCount messages from rank 0 to rank 1, and then polls until all are complete.
func exchangeOutstanding(t testing.TB, messageCount int, data memory.Region) *network {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	nodes, err := shm.NewLocal(2)
	require.NoError(t, err)
	n, checker := &network{completions: map[link.Transfer]bool{}}, contextChecker{ctx: ctx}
	var engines [2]*p2p.Engine
	var batches [2]p2p.Batch
	pendingCount := len(batches)
	for rank, node := range nodes {
		defer node.Close()
		engines[rank] = p2p.New(p2p.Config{Rank: rank, Size: 2, Near: node, Far: countingLink{node, n}, AllFar: true, MaxUnmatched: 1 << 30})
		defer engines[rank].Close()
		call := transport.Signature{Kind: transport.Send, Count: data.Bytes, ElemSize: 1}
		for range messageCount {
			engines[rank].Post(&batches[rank], &p2p.Message{Peer: 1 - rank, Send: rank == 0, Call: call, Data: data, AbortChecker: checker})
		}
		require.True(t, engines[rank].RegisterAsync(&batches[rank], nil, func() bool { return true }, func() { pendingCount-- }))
	}
	for pendingCount > 0 {
		engines[0].Poll()
		engines[1].Poll()
		n.step()
	}
	for rank, engine := range engines {
		require.NoError(t, engine.Wait(&transport.Waiter{}, &batches[rank]))
	}
	return n
}

func allocMessage(t testing.TB) memory.Region {
	data, err := memory.AllocHost(66_000)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, data.Mem.Free()) })
	return data
}

func TestLinkCallsGrowLinearlyWithOutstandingMessages(t *testing.T) {
	const messageCount = 200
	for name, data := range map[string]memory.Region{"zero-copy": allocMessage(t), "streamed": memory.Of(make([]byte, 66_000))} {
		small, large := exchangeOutstanding(t, messageCount, data), exchangeOutstanding(t, 10*messageCount, data)
		t.Logf("%s: %d and %d calls", name, small.callCount, large.callCount)
		require.LessOrEqual(t, large.callCount, 12*small.callCount, name)
		require.Equal(t, data.Mem != nil, large.transferCount == 10*messageCount, name)
	}
}

func BenchmarkOutstandingMessages(b *testing.B) {
	data := allocMessage(b)
	for _, messageCount := range []int{500, 5000} {
		b.Run(strconv.Itoa(messageCount), func(b *testing.B) {
			for b.Loop() {
				exchangeOutstanding(b, messageCount, data)
			}
		})
	}
}
