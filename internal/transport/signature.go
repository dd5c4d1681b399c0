package transport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Protocol changes whenever anything that ranks exchange changes its layout or meaning. It is a
// variable so that tests can simulate another version.
var Protocol = 3

// GetProtocolID names this rank's protocol and byte order, which all ranks of a job must share.
func GetProtocolID() string {
	order := "big"
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		order = "little"
	}
	return fmt.Sprintf("gpucomm protocol %d, %s-endian", Protocol, order)
}

// The errors that package comm exports.
var (
	ErrMismatch = errors.New("ranks disagree")
	ErrPeerLost = errors.New("peer lost")
)

// ErrUnbalanced is what every rank of a vector collective gets if their count checksums do not add up to zero.
var ErrUnbalanced = fmt.Errorf("%w on the lengths of their blocks", ErrMismatch)

// Signature is what the ranks of an operation must agree on. It crosses shared memory as it is.
type Signature struct {
	Count    int // elements in a block; the largest count, in a vector collective
	ElemSize uint32
	Root     int32 // or the number of a plan
	Kind     Kind
	Type     reduceops.Type
	Operator reduceops.Operator
	// PreparedID is 0 in a plain call, [Preparing] in Prepare, and in a prepared run that operation's ID.
	PreparedID uint32
}

// Values of a Signature that is only formatted, for which String omits the field.
const (
	UnknownCount = -1 // as Count
	NoPlan       = -1 // as Root
)

// Preparing is the PreparedID of an operation while it is being prepared.
const Preparing = math.MaxUint32

// Set is an assignment that does not stall on fields which have only just been stored one by one.
func (s *Signature) Set(to *Signature) {
	s.Count, s.Kind, s.ElemSize, s.Type, s.Root, s.Operator = to.Count, to.Kind, to.ElemSize, to.Type, to.Root, to.Operator
	s.PreparedID = to.PreparedID
}

// BlockBytes returns the size of a block.
func (s *Signature) BlockBytes() int { return s.Count * int(s.ElemSize) }

// Elements returns how many elements fill n bytes.
func (s *Signature) Elements(n int) int {
	if s.ElemSize&(s.ElemSize-1) == 0 { // a division is a tenth of a small operation
		return n >> bits.TrailingZeros32(s.ElemSize)
	}
	return n / int(s.ElemSize)
}

// String describes the call, as in "Reduce of 100 float32 with Sum, root 0".
func (s Signature) String() string { return s.format(int(s.Root)) }

// format takes root apart from Root, which an invalid one may not fit.
func (s Signature) format(root int) string {
	text, shape := s.Kind.String(), s.Kind.Shape()
	if s.PreparedID == Preparing {
		text = "Prepare of " + text
	} else if s.PreparedID != 0 {
		text = fmt.Sprintf("prepared (ID %d) %s", s.PreparedID, text)
	}
	if s.ElemSize == 0 {
		return text
	}
	elements := s.Type.String()
	if s.Type == reduceops.TypeOpaque {
		elements = fmt.Sprintf("%d-byte elements", s.ElemSize)
	}
	switch {
	case s.Count == UnknownCount || shape.IsVector && s.Count == 0:
		text += " of " + elements
	case shape.IsVector:
		text += fmt.Sprintf(" of up to %d %s per rank", s.Count, elements)
	case shape.SrcSplit || shape.DstSplit:
		text += fmt.Sprintf(" of %d %s per rank", s.Count, elements)
	default:
		text += fmt.Sprintf(" of %d %s", s.Count, elements)
	}
	if s.Operator != reduceops.OpNone {
		text += " with " + s.Operator.String()
	}
	if shape.Rooted() {
		text += fmt.Sprintf(", root %d", root)
	} else if (s.Kind == Pull || s.Kind == Push) && s.Root != NoPlan {
		text += fmt.Sprintf(", plan %d", s.Root)
	}
	return text
}

// Mismatch is the error of two ranks whose calls do not match.
type Mismatch struct {
	Ranks [2]int // in the job
	Calls [2]Signature
	// CommRanks is Ranks in the communicator, or nil where that is not known.
	CommRanks []int
}

// Error names both ranks and both calls.
func (m *Mismatch) Error() string {
	ranks := m.CommRanks
	if ranks == nil {
		ranks = m.Ranks[:]
	}
	first := 0
	if ranks[0] > ranks[1] {
		first = 1
	}
	formatCall := func(i int) string {
		return fmt.Sprintf("%s called %v", FormatRanks(ranks[i:i+1], m.Ranks[i:i+1]), m.Calls[i])
	}
	return fmt.Sprintf("%v: %s, but %s", ErrMismatch, formatCall(first), formatCall(1-first))
}

// Unwrap returns ErrMismatch.
func (m *Mismatch) Unwrap() error { return ErrMismatch }

// Flags describes a rank's buffers and verb. Ranks route by the union of all ranks' flags.
type Flags uint16

// The flags.
const (
	OnHost       Flags = 1 << iota
	OnDevice           // some buffer is device memory
	Private            // some host buffer is Go's memory, which no peer can map and MPI may not see
	Strided            // some buffer has gaps
	Unexportable       // some device buffer cannot be mapped by a peer
	Blocking           // this rank will not leave the operation to its streams
	Lengthy            // if staged, it must block, as it would delay other messages on its stream
)

// FlagsOf returns the flags of one region.
func FlagsOf(r *memory.Region) Flags {
	var f Flags
	switch {
	case r.Bytes == 0:
		return 0
	case r.OnDevice() && r.Mem.GPU.Exportable:
		f = OnDevice
	case r.OnDevice():
		f = OnDevice | Unexportable
	case r.Mem == nil:
		f = OnHost | Private
	default:
		f = OnHost
	}
	if r.Strided() {
		f |= Strided
	}
	return f
}
