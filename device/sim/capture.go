package sim

import (
	"cmp"
	"fmt"

	"github.com/gpucomm/gpucomm/device"
)

// capture is a graph capture on one stream. The context's lock guards it.
type capture struct {
	nodeCount int
	err       error // of the first prohibited call
}

// invalidate records a prohibited call, and returns that call's error.
func (p *capture) invalidate(call Call) error {
	err := fmt.Errorf("%v is not permitted during a graph capture, and has invalidated it", call)
	p.err = cmp.Or(p.err, err)
	return err
}

// BeginCapture opens a graph capture on s, as cuStreamBeginCapture does. Until end is called, work that
// is queued on s is counted and does not run. A call that waits for s, or that queries an event
// recorded in the capture, fails and invalidates the capture, which end reports.
func (t *Controls) BeginCapture(s *device.Stream) (end func() (nodeCount int, err error)) {
	own, p := t.unwrapStream(s), new(capture)
	t.locked(func(*context) { own.capture = p })
	return func() (nodeCount int, err error) {
		t.locked(func(*context) { own.capture, nodeCount, err = nil, p.nodeCount, p.err })
		return nodeCount, err
	}
}
