package p2p

import (
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Channel is a [transport.Exchanger] for one group, at an address that nothing else uses.
type Channel struct {
	Engine *Engine
	// Out and In are the addresses of sends and of receives. They differ only where one rank may be
	// in the group twice.
	Out, In Address
	Ranks   []int // in the job, by rank in the group

	batch    Batch
	messages []Message
}

// Exchange implements [transport.Exchanger].
func (c *Channel) Exchange(w *transport.Waiter, parts []transport.Part) error {
	if len(c.messages) < len(parts) {
		c.messages = make([]Message, len(parts))
	}
	c.Engine.mu.Lock()
	for i := range parts {
		m, part := &c.messages[i], &parts[i]
		m.Address, m.Peer, m.Send, m.UpTo, m.Data, m.AbortChecker = c.In, c.Ranks[part.Peer], part.Send, part.UpTo, part.Data, w.AbortChecker
		m.Call = transport.Signature{Count: part.Data.Bytes, ElemSize: 1, Kind: transport.Send, Type: reduceops.TypeUint8}
		if part.Send {
			m.Address = c.Out
		}
		c.Engine.post(&c.batch, m)
	}
	c.Engine.wakeProgressOwner()
	c.Engine.mu.Unlock()
	err := c.Engine.Wait(w, &c.batch)
	for i := range parts {
		m := &c.messages[i]
		parts[i].Data, m.Data, m.AbortChecker = m.Data, memory.Region{}, nil
	}
	return err
}
