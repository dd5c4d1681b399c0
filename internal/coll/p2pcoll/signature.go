package p2pcoll

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// ParseSignature returns the sender's call if message looks like one of a header exchange. Data
// messages have no marker, so the result is only for diagnostics.
func ParseSignature(message []byte) (s transport.Signature, ok bool) {
	if len(message) < headerBytes {
		return s, false
	}
	var h header
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&h)), headerBytes), message)
	s = h.signature
	if s.Kind == transport.Barrier || s.Kind == transport.Split || s.Kind == transport.Plan || s.Kind == transport.Fold {
		return s, s.Count == 0 && s.ElemSize == 0 && s.Root == 0
	}
	const maxCount, maxRoot = 1 << 40, 1 << 24
	return s, s.Kind.Collective() && s.ElemSize > 0 && uint(s.Count) < maxCount && uint32(s.Root) < maxRoot
}
