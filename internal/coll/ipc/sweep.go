package ipc

import "time"

const (
	// sweepInterval is how soon an importer closes a mapping that its owner has invalidated.
	sweepInterval = 10 * time.Millisecond
	// exportsPerSweep keeps sweeps under a hundredth of a core, as a check takes about a microsecond.
	exportsPerSweep = 100
)

// sweeper is the timer of a [RegistrationCache]. It allocates nothing while no mapping changes.
type sweeper struct {
	timer *time.Timer
	due   bool

	// Scratch of the running sweep.
	exports []*export
	ranks   []int
}

// newSweeper has room for a usual job, as its first sweep runs in the midst of calls that allocate nothing.
func newSweeper() sweeper {
	const usualRankCount = 16
	return sweeper{exports: make([]*export, 0, exportsPerSweep), ranks: make([]int, 0, usualRankCount)}
}

func (s *sweeper) stop() {
	if s.timer != nil {
		s.timer.Stop()
	}
}

// scheduleSweep starts the timer unless a sweep is due. The caller holds mu.
func (c *RegistrationCache) scheduleSweep() {
	s := &c.sweeper
	switch {
	case s.due:
	case s.timer == nil:
		s.timer = time.AfterFunc(sweepInterval, c.sweep)
	default:
		s.timer.Reset(sweepInterval)
	}
	s.due = true
}

// sweep closes the imports that peers have invalidated. It also checks a random sample of the exports,
// and invalidates those that their owner has freed without FreeAndWait, as a mapping keeps them allocated.
func (c *RegistrationCache) sweep() {
	c.remapping.Lock()
	defer c.remapping.Unlock()
	if c.closed {
		return
	}
	s := &c.sweeper
	c.mu.Lock()
	s.exports, s.ranks = s.exports[:0], s.ranks[:0]
	for _, e := range c.exporter.byBase {
		if s.exports = append(s.exports, e); len(s.exports) == exportsPerSweep {
			break
		}
	}
	for rank := range c.imports {
		s.ranks = append(s.ranks, rank)
	}
	c.mu.Unlock()

	for _, e := range s.exports {
		if found, err := c.gpu.Device.Driver().Lookup(e.allocation.Base); err != nil || found.ID != e.allocation.ID {
			c.lockAndInvalidate(e)
		}
	}
	for _, rank := range s.ranks {
		c.closeInvalidated(rank)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	remaining := len(c.exporter.byBase)
	for _, peer := range c.imports {
		remaining += len(peer.byID) + len(peer.invalidated)
	}
	if s.due = false; remaining > 0 {
		c.scheduleSweep()
	}
}
