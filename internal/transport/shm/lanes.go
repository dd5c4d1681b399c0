package shm

import (
	"errors"
	"fmt"
	"iter"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// laneDirectory maps lanes to the blocks of their teams. An entry has the lane in its high half and
// the block's page index in its low half, which is 0 if the allocation failed. Entries are claimed
// in order and never change, so all members find the same result for a lane.
type laneDirectory [32]atomic.Uint64

func getLaneOffset(entry uint64) int { return int(uint32(entry)) * heap.PageSize }

// NewLaneTeam returns the team of a lane other than 0, or nil if the lane is not among the first 32
// that any member asks for. All members get the same result. A rank calls it at most once per lane.
func (r *CommSegment) NewLaneTeam(lane uint32, wide transport.Team) *Team {
	offset := r.claimLane(lane)
	if offset == 0 {
		return nil
	}
	block, err := r.openLaneBlock(offset)
	if err != nil {
		// The other members use the lane's team, so nil would make them hang. This one fails when it waits.
		team := r.newTeam(make([]byte, getTeamBytes(len(r.members))), wide)
		team.mapError = fmt.Errorf("mapping the shared memory of lane %d: %w", lane, err)
		return team
	}
	return r.newTeam(block.Bytes(), wide)
}

// claimLane returns the offset of the lane's block, or 0 if it has none.
func (r *CommSegment) claimLane(lane uint32) (offset int) {
	for i := 0; i < len(r.state.lanes) && lane != 0; i++ {
		entry := &r.state.lanes[i]
		if entry.Load() == 0 {
			offset, err := r.node.AllocBlock(getTeamBytes(len(r.members)))
			if !entry.CompareAndSwap(0, uint64(lane)<<32|uint64(offset/heap.PageSize)) && err == nil {
				_ = r.node.FreeBlock(offset) // a failure only leaks untouched pages
			}
		}
		if claimed := entry.Load(); uint32(claimed>>32) == lane {
			return getLaneOffset(claimed)
		}
	}
	return 0
}

// openLaneBlock takes no reference: a lane's block lives as long as the communicator's.
func (r *CommSegment) openLaneBlock(offset int) (*Block, error) {
	return r.node.OpenBlock(offset, getTeamBytes(len(r.members)), 1)
}

func (d *laneDirectory) iterateOffsets() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range d {
			if offset := getLaneOffset(d[i].Load()); offset != 0 && !yield(offset) {
				return
			}
		}
	}
}

func (r *CommSegment) freeLanes() (err error) {
	for offset := range r.state.lanes.iterateOffsets() {
		err = errors.Join(err, r.node.FreeBlock(offset))
	}
	return err
}
