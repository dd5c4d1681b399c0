package ipc

import (
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// Transfer is one run of an [Executable]. The zero value is ready for Begin, again after each Release.
type Transfer struct {
	*Executable
	segment *shm.CommSegment
	call    *transport.Call
	offset  uint64 // of its sequence numbers from those of the first run

	stream *device.Stream // the library's own, if a failure has left work on it

	step    transport.Call
	views   []driver.View
	waits   []driver.Word
	awaited []int
}

// Begin makes t the next run of e, which the caller has acquired. Release must follow.
func (t *Transfer) Begin(e *Executable, segment *shm.CommSegment, c *transport.Call) {
	e.acquire()
	t.Executable, t.segment, t.call, t.offset = e, segment, c, sequencePerRun*(e.runCount.Add(1)-1)
}

// launch queues this GPU's share.
func (t *Transfer) launch(s driver.Stream) error {
	c := t.call
	for _, step := range t.schedule.Steps {
		if c.Reduction == nil {
			for i := range step.Dsts {
				if err := memory.QueueCopy(s, &step.Views[i], &step.Views[step.Dsts]); err != nil {
					return err
				}
			}
			continue
		}
		t.views = t.views[:0]
		for i := range step.Views {
			t.views = append(t.views, step.Views[i].View())
		}
		if err := s.Combine(c.Type, c.Operator, t.views[:step.Dsts], t.views[step.Dsts:], step.Views[0].Bytes/int(c.ElemSize)); err != nil {
			return err
		}
	}
	return nil
}

// RunWithBarriers is RunOnHost for an executable without signals.
func (t *Transfer) RunWithBarriers(w *transport.Waiter, team transport.Team) error {
	if _, err := transport.AllReduceFlags(team, w, t.call, &t.step, 0); err != nil {
		return err
	}
	if err := t.doShare(w); err != nil {
		return err
	}
	_, err := transport.AllReduceFlags(team, w, t.call, &t.step, 0)
	return err
}

// doShare does this GPU's share on a stream of the library's, and waits for it.
func (t *Transfer) doShare(w *transport.Waiter) error {
	if len(t.schedule.Steps) == 0 {
		return nil
	}
	defer w.Track.Span(t.call.Work(), w.Track.Now())
	g := t.cache.gpu
	s, err := g.Stream()
	if err != nil {
		return err
	}
	if err = t.launch(s.Driver()); err == nil {
		err = g.Finish(w, s)
	}
	if g.Return(w, s, err); err != nil {
		t.stream = s
		return err
	}
	return t.segment.CheckNotAborted()
}

// Drain waits for what a failed run has left on the library's stream, which may write to peers.
func (t *Transfer) Drain() {
	if t.stream != nil {
		_ = t.stream.Sync() // a stream that has failed writes no more
	}
}

// Release undoes Begin, once no stream and no peer can touch the operation.
func (t *Transfer) Release() {
	t.Unacquire()
	t.Executable, t.call, t.stream = nil, nil, nil
}
