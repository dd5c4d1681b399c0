// Package shm is the embedded transport: shared memory among the ranks of one node, be they
// processes or goroutines.
//
// A [BootstrapServer] hands each rank the node's control segment and the others' heaps. A [Node] is a rank's
// view of them, with a ring to every peer for point-to-point frames. A [CommSegment] holds a communicator's
// state, and its [Team]s run collectives.
package shm

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// MaxRanks is the most ranks on one node.
const MaxRanks = 512

// cacheLinePair keeps words that different ranks write apart. Processors fetch cache lines in pairs.
const cacheLinePair = 128

// WordsPerRank is how many words of a rank's own its streams can signal through.
const WordsPerRank = 8192

// record is a rank's state in the control segment. Only that rank writes it, except for events.
type record struct {
	events   wait.EventCount // for frames to this rank, and for space in its rings to others
	_        [cacheLinePair - 4]byte
	endpoint cmaEndpoint
	Status
	invalidations InvalidationLog
}

// segmentHeader starts the control segment.
type segmentHeader struct {
	teamEvents wait.EventCount // notified with the event count of any team that has a sleeper
	_          [cacheLinePair - 4]byte
	allocator  allocator
}

// segment is a mapping of the start of the control segment, which is sparse. It holds a header,
// a record, an export table and the words of each rank, and a ring for each ordered pair.
type segment struct {
	fd, size                   int
	mem                        []byte
	blocks                     *heap.Peer // the rest of the file; it owns fd
	exportsAt                  int
	wordsAt, ringsAt, blocksAt int
	ringData                   int
}

const recordsAt = (int(unsafe.Sizeof(segmentHeader{})) + cacheLinePair - 1) / cacheLinePair * cacheLinePair

const recordBytes = (int(unsafe.Sizeof(record{})) + cacheLinePair - 1) / cacheLinePair * cacheLinePair

func computeLayout(size int) segment {
	s := segment{size: size, ringData: transport.RingBytes(size)}
	s.exportsAt = heap.RoundUp(recordsAt+size*recordBytes, heap.PageSize)
	s.wordsAt = heap.RoundUp(s.exportsAt+size*MaxExports*s.countSlotWords()*8, heap.PageSize)
	s.ringsAt = heap.RoundUp(s.wordsAt+size*WordsPerRank*8, heap.PageSize)
	s.blocksAt = heap.RoundUp(s.ringsAt+size*size*(ringFixedBytes+s.ringData), heap.PageSize)
	return s
}

func checkNodeSize(size int) error {
	if size < 1 || size > MaxRanks {
		return fmt.Errorf("a node has 1 to %d ranks, not %d", MaxRanks, size)
	}
	return nil
}

// createSegment makes the control segment of a node, with the CommSegment of all its ranks allocated.
func createSegment(size int) (*segment, error) {
	if err := checkNodeSize(size); err != nil {
		return nil, err
	}
	fd, err := heap.NewFile("gpucomm-node")
	if err != nil {
		return nil, err
	}
	if err := unix.Ftruncate(fd, int64(computeLayout(size).blocksAt)); err != nil {
		return nil, errors.Join(fmt.Errorf("sizing shared memory: %w", err), unix.Close(fd))
	}
	s, err := openSegment(fd, size)
	if err != nil {
		return nil, err
	}
	if _, err := s.allocBlock(getCommSegmentBytes(size)); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

// openSegment takes over fd.
func openSegment(fd, size int) (*segment, error) {
	s := computeLayout(size)
	s.fd = fd
	var err error
	if s.mem, err = s.mapFixedPart(); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	s.blocks = heap.NewPeerAt(fd, s.blocksAt)
	return &s, nil
}

// mapFixedPart checks the file's size first, as touching a page beyond it is a SIGBUS.
func (s *segment) mapFixedPart() ([]byte, error) {
	var file unix.Stat_t
	if err := unix.Fstat(s.fd, &file); err != nil {
		return nil, err
	}
	if int(file.Size) < s.blocksAt {
		return nil, fmt.Errorf("the control segment is %d bytes, expected at least %d", file.Size, s.blocksAt)
	}
	return heap.Map(s.fd, 0, s.blocksAt)
}

func (s *segment) close() error { return errors.Join(unix.Munmap(s.mem), s.blocks.Close()) }

func (s *segment) getHeader() *segmentHeader { return (*segmentHeader)(unsafe.Pointer(&s.mem[0])) }

func (s *segment) getRecord(rank int) *record {
	return (*record)(unsafe.Pointer(&s.mem[recordsAt+rank*recordBytes]))
}

// reopenFile returns a descriptor of the segment that shares no lock with s.fd.
func (s *segment) reopenFile() (int, error) {
	fd, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", s.fd), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("reopening shared memory: %w", err)
	}
	return fd, nil
}

// acquireLivenessLock opens the segment anew for a rank, and locks that rank's byte through the new descriptor.
// The kernel drops the lock when the rank's last use of it goes, however the rank ends, and keeps it
// while the rank is only stopped or slow. Unlike a process ID, it works across PID namespaces.
func (s *segment) acquireLivenessLock(rank int) (int, error) {
	fd, err := s.reopenFile()
	if err != nil {
		return -1, err
	}
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: int64(rank), Len: 1}); err != nil {
		return -1, errors.Join(fmt.Errorf("locking shared memory: %w", err), unix.Close(fd))
	}
	return fd, nil
}

// isAlive reports whether another rank still holds its liveness lock, or that the query failed.
func (s *segment) isAlive(rank int) bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(rank), Len: 1}
	return unix.FcntlFlock(uintptr(s.fd), unix.F_OFD_GETLK, &lock) != nil || lock.Type != unix.F_UNLCK
}
