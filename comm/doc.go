// Package comm moves and reduces data between the ranks of a job, from host or device memory.
//
// An operation is a value, made by a function such as [AllReduce] or [Send]. Three verbs run any of
// them: [Comm.Do] returns when the result is there, [Comm.Start] returns at once, and [Comm.Enqueue]
// leaves the waiting to the buffers' stream. [Comm.Prepare] sets operations up once, for many runs.
//
// A device pointer goes straight to the transport wherever that works. Wherever it does not, the same
// call goes through pinned host memory, and [Comm.Explain] says which and why.
//
// Every collective compares the ranks' calls, and every wait watches its context and its
// peers. So ranks that disagree get [ErrMismatch], and those that wait for a dead one [ErrPeerLost].
// A failed operation breaks its communicator on every rank, and later calls return [ErrBroken].
package comm
