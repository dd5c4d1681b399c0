package core

// IsAwaited implements [p2p.Control].
func (j *job) IsAwaited(rank int, since int64) bool { return j.Node.IsAwaitedSince(rank, since) }

// AbortContext implements [p2p.Control].
func (j *job) AbortContext(context uint64, err error) (remoteRanks []int, cause []byte) {
	cause = encodeCause(err)
	j.Aborted(context, cause)
	j.mu.Lock()
	defer j.mu.Unlock()
	if c := j.contexts[context]; c != nil {
		remoteRanks = c.far
	}
	return remoteRanks, cause
}
