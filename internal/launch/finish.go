package launch

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"
)

// minDrainTimeout is the least time that an interrupted job waits for Stdout and Stderr after the kill.
const minDrainTimeout = time.Second

// finish passes on the last output. The ranks' descendants get the grace period to exit, since one may be
// a tee or a program that is writing a checkpoint behind a wrapper. They are then killed.
func (s *supervisor) finish(ctx context.Context) {
	s.notices.Close()
	defer s.kill()
	if s.killed {
		s.output.hurry()
	} else if s.killAt == nil {
		s.killAt = time.After(s.Grace)
	}
	var killedPIDs []int
	var pollAt, abandonAt <-chan time.Time
	for done := s.output.done(); ; {
		if done == nil {
			if s.killed || len(s.listDescendants()) == 0 {
				break
			}
			pollAt = time.After(pollInterval)
		}
		if s.killed && s.interrupted && abandonAt == nil {
			abandonAt = time.After(max(s.Grace, minDrainTimeout))
		}
		select {
		case err := <-done:
			if done = nil; err != nil {
				s.fail(&Failure{1, fmt.Errorf("passing on the ranks' output: %w", err)})
			}
		case <-pollAt:
		case <-s.killAt:
			killedPIDs = s.listDescendants()
			s.kill()
			s.output.hurry()
		case <-abandonAt:
			return
		case <-ctx.Done():
			s.fail(&Failure{1, context.Cause(ctx)})
			s.output.hurry()
			return
		case sig := <-s.Signals:
			if s.handle(sig.(syscall.Signal)) {
				return
			}
		}
	}
	if killedPIDs != nil && s.failure == nil {
		notice := fmt.Appendf(nil, "gpucomm: killed PIDs %v, still running %v after the last rank exited (see --grace)\n", killedPIDs, s.Grace)
		s.output.write(&stream{to: s.output.stderr}, notice)
	}
}

// listDescendants returns the PIDs of the job's live processes.
func (s *supervisor) listDescendants() (pids []int) {
	for pid, group := range listSessionProcesses() {
		inRankGroup := slices.ContainsFunc(s.processes, func(p *process) bool { return p.cmd.Process.Pid == group })
		if inRankGroup && isAlive(pid) || s.hasJobVariable(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}
