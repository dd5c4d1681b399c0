package shm

import (
	"errors"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Node is one rank's view of the ranks that share its memory. Its methods take ranks of the job.
type Node struct {
	// Policy suits waiting to the node's cores.
	Policy wait.Policy

	segment          *segment
	sleepers         *wait.Multiplexer // for the event counts of teams
	rank             int               // on the node
	ranks            []int             // in the job, by rank on the node
	local            []int             // the inverse, with -1 for other nodes
	heaps            []*heap.Peer
	seenAt           []atomic.Int64 // when each rank was last found alive
	in, out          []ring
	nextPoll         int
	isCMADenied      atomic.Bool
	releaseExitFutex func() // nil for a goroutine rank
}

func newNode(s *segment, rank int, heapFiles []int, policy wait.Policy) *Node {
	n := &Node{Policy: policy, segment: s, rank: rank, seenAt: make([]atomic.Int64, s.size)}
	n.sleepers = wait.NewMultiplexer(&s.getHeader().teamEvents)
	for peer := range s.size {
		if peer < len(heapFiles) {
			n.heaps = append(n.heaps, heap.NewPeer(heapFiles[peer]))
		} else {
			n.heaps = append(n.heaps, n.heaps[0]) // goroutine ranks share one
		}
		n.in, n.out = append(n.in, s.getRing(peer, rank, peer)), append(n.out, s.getRing(rank, peer, peer))
		n.ranks = append(n.ranks, peer)
	}
	n.local, s.getRecord(rank).endpoint = n.ranks, getOwnEndpoint()
	return n
}

// NewLocal returns the nodes of size ranks that are goroutines of this process.
func NewLocal(size int) (nodes []*Node, err error) {
	s, err := createSegment(size)
	if err != nil {
		return nil, err
	}
	policy := wait.NewPolicy(size, min(runtime.GOMAXPROCS(0), runtime.NumCPU()), size > 1)
	for rank := 0; rank < size && err == nil; rank++ {
		var node *Node
		if node, err = s.localNode(rank, policy); err == nil {
			nodes = append(nodes, node)
		}
	}
	if err = errors.Join(err, s.close()); err != nil {
		for _, node := range nodes {
			err = errors.Join(err, node.Close())
		}
		return nil, err
	}
	return nodes, nil
}

func (s *segment) localNode(rank int, policy wait.Policy) (*Node, error) {
	file, err := heap.File()
	if err != nil {
		return nil, err
	}
	lockFile, err := s.acquireLivenessLock(rank)
	if err != nil {
		return nil, err
	}
	own, err := openSegment(lockFile, s.size)
	if err != nil {
		return nil, err
	}
	if file, err = unix.FcntlInt(uintptr(file), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return nil, errors.Join(err, own.close())
	}
	return newNode(own, rank, []int{file}, policy), nil
}

// Place says which ranks of a larger job the node's are. Until then the node is the whole job.
func (n *Node) Place(ranks []int, jobSize int) {
	n.ranks, n.local = ranks, make([]int, jobSize)
	for rank := range n.local {
		n.local[rank] = -1
	}
	for local, rank := range ranks {
		n.local[rank] = local
	}
}

// Rank returns this rank in the job.
func (n *Node) Rank() int { return n.ranks[n.rank] }

// Has reports whether rank is on this node.
func (n *Node) Has(rank int) bool { return n.local[rank] >= 0 }

// Heap returns the heap of a rank of this node.
func (n *Node) Heap(rank int) *heap.Peer { return n.heaps[n.local[rank]] }

// Status returns what a rank of this node shows of itself.
func (n *Node) Status(rank int) *Status { return &n.segment.getRecord(n.local[rank]).Status }

// GetEventCount returns the event count that peers notify on a new frame, freed ring space or an abort.
func (n *Node) GetEventCount() *wait.EventCount { return &n.segment.getRecord(n.rank).events }

// Words returns the pages that hold every rank's words, for a device to register.
func (n *Node) Words() []atomic.Uint64 {
	s := n.segment
	return unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&s.mem[s.wordsAt])), (s.ringsAt-s.wordsAt)/8)
}

// FirstWord returns where in Words the [WordsPerRank] of a rank of this node start.
func (n *Node) FirstWord(rank int) int { return n.local[rank] * WordsPerRank }

// Alive reports whether a rank of this node was running a moment ago.
func (n *Node) Alive(rank int) bool {
	local, now := n.local[rank], int64(wait.Now())
	if seen := n.seenAt[local].Load(); local == n.rank || seen != 0 && now-seen < int64(wait.Tick/2) {
		return true
	}
	if !n.segment.isAlive(local) {
		return false
	}
	n.seenAt[local].Store(now)
	return true
}

// Gone reports whether a rank of this node has ended, or is ending. Its last writes, and those of
// its GPU, are over only once it is not Alive.
func (n *Node) Gone(rank int) bool { return n.Status(rank).exitFutex.hasOwnerDied() || !n.Alive(rank) }

// Died reports whether a rank of this node has gone without leaving.
func (n *Node) Died(rank int) bool { return n.Gone(rank) && !n.Status(rank).left.Load() }

// Leave tells the others that this rank has left every communicator, even one that it never opened.
func (n *Node) Leave() { n.segment.getRecord(n.rank).left.Store(true) }

// Close leaves the node. Its CommSegments must have been closed.
func (n *Node) Close() error {
	if n.Leave(); n.releaseExitFutex != nil {
		n.releaseExitFutex()
	}
	err := n.segment.close()
	for i, peer := range n.heaps {
		if i == 0 || peer != n.heaps[0] {
			err = errors.Join(err, peer.Close())
		}
	}
	return err
}
