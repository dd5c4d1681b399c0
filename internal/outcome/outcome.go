// Package outcome lets a stream report the failure of an enqueued operation. The driver cannot: a failed
// operation unblocks its stream, which then runs on as if the data had arrived.
package outcome

import (
	"slices"
	"sync"
)

// Log is a sequence of enqueued operations, numbered by tickets from 1. After one fails, all later ones do.
type Log interface {
	// GetFailure returns the failure of an operation that its stream has passed. It does not block.
	GetFailure(ticket int64) error
	// IsSettled reports whether GetFailure returns nil for ticket from now on.
	IsSettled(ticket int64) bool
}

// Mark names one operation of a log.
type Mark struct {
	Log    Log
	Ticket int64
}

// Set has the latest mark of each log. It is safe for concurrent use, and the zero value is empty.
type Set struct {
	mu    sync.Mutex
	marks []Mark
}

// Add includes mark.
func (s *Set) Add(mark Mark) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.marks = slices.DeleteFunc(s.marks, func(old Mark) bool {
		if old.Log == mark.Log {
			mark.Ticket = max(mark.Ticket, old.Ticket)
			return true
		}
		return old.Log.IsSettled(old.Ticket)
	})
	s.marks = append(s.marks, mark)
}

// appendMarks drops the settled marks, and appends the others to list.
func (s *Set) appendMarks(list []Mark) []Mark {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.marks = slices.DeleteFunc(s.marks, func(mark Mark) bool { return mark.Log.IsSettled(mark.Ticket) })
	return append(list, s.marks...)
}

// stackMarks is how many marks are copied without an allocation.
const stackMarks = 8

// Merge includes the marks of other.
func (s *Set) Merge(other *Set) {
	for _, mark := range other.appendMarks(make([]Mark, 0, stackMarks)) {
		s.Add(mark)
	}
}

// GetFailure returns the first failure among the marks, all of which their streams have passed.
func (s *Set) GetFailure() error {
	for _, mark := range s.appendMarks(make([]Mark, 0, stackMarks)) {
		if err := mark.Log.GetFailure(mark.Ticket); err != nil {
			return err
		}
	}
	return nil
}

// Clear removes all marks.
func (s *Set) Clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.marks = slices.Delete(s.marks, 0, len(s.marks))
}
