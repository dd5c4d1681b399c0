package shm

import (
	"errors"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/heap"
)

// fixedTeamCount is the number of teams that every CommSegment has, each with its own order of collectives.
const fixedTeamCount = 2

// MaxCause is the maximum length in bytes of an abort cause.
const MaxCause = 1000

// CommSegment is what the members of one communicator share on a node.
type CommSegment struct {
	node         *Node
	members      []int // in the job
	me           int
	block        *Block
	mem          []byte
	state        *commState
	memberStates []memberState
	fence        atomic.Uint32
}

type commState struct {
	// abortedBy is 1 + the first member to abort. It wrote its cause beforehand, so
	// dying at any point leaves no reader waiting.
	abortedBy atomic.Uint32
	forced    atomic.Bool
	_         [cacheLinePair - 8]byte
	lanes     laneDirectory
}

// memberState is written only by its member.
type memberState struct {
	left          atomic.Bool
	inFlightCount atomic.Int32
	causeBytes    uint32
	cause         [MaxCause + 12]byte
}

func getTeamsOffset(members int) int {
	return heap.RoundUp(int(unsafe.Sizeof(commState{}))+members*int(unsafe.Sizeof(memberState{})), heap.PageSize)
}

func getCommSegmentBytes(members int) int {
	return heap.RoundUp(getTeamsOffset(members)+fixedTeamCount*getTeamBytes(members), heap.PageSize)
}

// GetWorldOffset returns the offset of the CommSegment of all the node's ranks, which is allocated first.
func (n *Node) GetWorldOffset() int { return heap.PageSize }

// ReserveCommSegment allocates the block of a CommSegment with up to the given number of members.
func (n *Node) ReserveCommSegment(members int) (int, error) {
	return n.AllocBlock(getCommSegmentBytes(members))
}

// OpenCommSegment opens the CommSegment at offset, as every one of its members does with the same list.
func (n *Node) OpenCommSegment(offset int, members []int) (*CommSegment, error) {
	block, err := n.OpenBlock(offset, getCommSegmentBytes(len(members)), len(members))
	if err != nil {
		return nil, err
	}
	mem := block.Bytes()
	return &CommSegment{
		node: n, members: members, me: slices.Index(members, n.Rank()), block: block, mem: mem,
		state:        (*commState)(unsafe.Pointer(&mem[0])),
		memberStates: unsafe.Slice((*memberState)(unsafe.Pointer(&mem[unsafe.Sizeof(commState{})])), len(members)),
	}, nil
}

// Broken reports whether any member has called AbortComm.
func (r *CommSegment) Broken() bool { return r.state.abortedBy.Load() != 0 }

// ErrAbandoned is the error of [CommSegment.CheckNotAborted].
var ErrAbandoned = errors.New("a peer has aborted the operation")

// CheckNotAborted is for a member that has read a peer's buffer, before it tells anyone so. It fails if the
// communicator is aborted: a peer aborts it before its failed call returns and its caller reuses the buffer.
func (r *CommSegment) CheckNotAborted() error {
	r.fence.Add(1) // keeps the reads ahead of the load below, which a load alone would not
	if r.Broken() {
		return ErrAbandoned
	}
	return nil
}

// AbortComm aborts the communicator, and reports whether this cause is the first. A member makes one call at a time.
func (r *CommSegment) AbortComm(cause []byte) (first bool) {
	if r.Broken() {
		return false
	}
	member := &r.memberStates[r.me]
	member.causeBytes = uint32(copy(member.cause[:], cause))
	first = r.state.abortedBy.CompareAndSwap(0, uint32(r.me+1))
	for i := range fixedTeamCount {
		r.node.sleepers.NotifyAll(getTeamEventCount(r.getTeamMemory(i)))
	}
	for offset := range r.state.lanes.iterateOffsets() {
		if block, err := r.openLaneBlock(offset); err == nil {
			r.node.sleepers.NotifyAll(getTeamEventCount(block.Bytes()))
		}
	}
	for _, rank := range r.members {
		r.node.segment.getRecord(r.node.local[rank]).events.NotifyAll()
	}
	return first
}

// Cause returns what the first AbortComm was given.
func (r *CommSegment) Cause() []byte {
	member := &r.memberStates[(r.state.abortedBy.Load()-1)%uint32(len(r.memberStates))]
	return slices.Clone(member.cause[:min(int(member.causeBytes), len(member.cause))])
}

// Force announces that words are about to be set by others than their owners, to free streams.
func (r *CommSegment) Force() { r.state.forced.Store(true) }

// Forced reports whether Force was called, after which no word proves that data arrived.
func (r *CommSegment) Forced() bool { return r.state.forced.Load() }

// Leave tells the others that this member will do nothing more here.
func (r *CommSegment) Leave() { r.memberStates[r.me].left.Store(true) }

// Left reports whether the member with the given index has left the communicator or the node.
func (r *CommSegment) Left(member int) bool {
	return r.memberStates[member].left.Load() || r.node.Status(r.members[member]).left.Load()
}

// AddInFlight adds to the count of this member's failed operations whose device work may still touch the
// others' memory.
func (r *CommSegment) AddInFlight(delta int32) { r.memberStates[r.me].inFlightCount.Add(delta) }

// IsQuiescent reports whether every member has died, or has left with no operation in flight.
func (r *CommSegment) IsQuiescent() bool {
	for i, rank := range r.members {
		if (!r.Left(i) || r.memberStates[i].inFlightCount.Load() != 0) && r.node.Alive(rank) {
			return false
		}
	}
	return true
}

// Close drops this member's reference. The last member to do so frees the memory.
func (r *CommSegment) Close() error {
	if !r.block.dropReference() {
		return nil
	}
	return errors.Join(r.freeLanes(), r.block.free())
}
