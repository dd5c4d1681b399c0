// Package transporttest runs a [transport.Team] on goroutines over a network that counts its
// messages, and checks collectives against a serial oracle.
package transporttest

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Network joins ranks that are goroutines. A send ends only when it has been received, so a schedule
// that relies on buffering fails here.
type Network struct {
	// Sent, if set, hears of every message, one at a time.
	Sent func(from, to, bytes int)

	mu      sync.Mutex
	waiting map[route][]*posted
	ranks   []rankState
	running int // ranks that are neither blocked nor finished
	err     error
}

type route struct {
	from, to int
	channel  string
}

type posted struct {
	part *transport.Part
	rank int
}

type rankState struct {
	wake    *sync.Cond
	pending int
}

// ErrDeadlock ends the exchanges of ranks that wait for what no rank will do.
var ErrDeadlock = errors.New("every rank that is left is waiting")

// Run calls f for each of n ranks at once, and returns the first error.
func (n *Network) Run(ranks int, f func(rank int, w *transport.Waiter) error) error {
	n.waiting, n.ranks, n.running, n.err = map[route][]*posted{}, make([]rankState, ranks), ranks, nil
	for rank := range n.ranks {
		n.ranks[rank].wake = sync.NewCond(&n.mu)
	}
	var all sync.WaitGroup
	for rank := range ranks {
		all.Go(func() {
			err := f(rank, &transport.Waiter{AbortChecker: patient{}})
			n.mu.Lock()
			defer n.mu.Unlock()
			if err != nil {
				n.fail(fmt.Errorf("rank %d: %w", rank, err))
			}
			n.pause()
		})
	}
	all.Wait()
	return n.err
}

type patient struct{}

func (patient) Check([]int) error           { return nil }
func (patient) DeferRelease(release func()) { release() }

func (n *Network) fail(err error) {
	if n.err == nil {
		n.err = err
		for i := range n.ranks {
			n.ranks[i].wake.Signal()
		}
	}
}

func (n *Network) pause() {
	if n.running--; n.running == 0 && len(n.waiting) > 0 {
		n.fail(ErrDeadlock)
	}
}

// Exchanger returns rank's end of a channel among the given ranks. It reads them at each exchange.
func (n *Network) Exchanger(channel string, rank int, ranks []int) transport.Exchanger {
	return &end{n, channel, rank, ranks}
}

type end struct {
	network *Network
	channel string
	rank    int
	ranks   []int
}

func (e *end) Exchange(_ *transport.Waiter, parts []transport.Part) error {
	n := e.network
	n.mu.Lock()
	defer n.mu.Unlock()
	me := &n.ranks[e.rank]
	for i := 0; i < len(parts) && n.err == nil; i++ {
		way := route{e.ranks[parts[i].Peer], e.rank, e.channel}
		if parts[i].Send {
			way.from, way.to = way.to, way.from
		}
		queue := n.waiting[way]
		if len(queue) == 0 || queue[0].part.Send == parts[i].Send {
			n.waiting[way] = append(queue, &posted{&parts[i], e.rank})
			me.pending++
			continue
		}
		if n.waiting[way] = queue[1:]; len(queue) == 1 {
			delete(n.waiting, way)
		}
		n.match(way, &parts[i], queue[0].part)
		other := &n.ranks[queue[0].rank]
		if other.pending--; other.pending == 0 {
			n.running++
			other.wake.Signal()
		}
	}
	if me.pending > 0 {
		n.pause()
	}
	for me.pending > 0 && n.err == nil {
		me.wake.Wait()
	}
	return n.err
}

func (n *Network) match(way route, send, receive *transport.Part) {
	if receive.Send {
		send, receive = receive, send
	}
	bytes := send.Data.Bytes
	if room := receive.Data.Bytes; bytes > room || bytes < room && !receive.UpTo {
		n.fail(fmt.Errorf("rank %d sent %d bytes where rank %d expected %d", way.from, bytes, way.to, room))
		return
	}
	receive.Data.Narrow(0, bytes)
	memory.CopyHost(&receive.Data, &send.Data)
	if n.Sent != nil {
		n.Sent(way.from, way.to, bytes)
	}
}
