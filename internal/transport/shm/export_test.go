package shm

// HasExitFutexFired ignores the liveness lock, unlike Gone.
func (n *Node) HasExitFutexFired(rank int) bool { return n.Status(rank).exitFutex.hasOwnerDied() }
