package p2p

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/transport"
)

func TestShortUnexpectedMessagesDoNotReuseLongBuffers(t *testing.T) {
	var s unexpectedQueue
	rng, long := rand.New(rand.NewPCG(1, 2)), make([]byte, transport.EagerBytes)
	for range 1000 {
		odd := rng.IntN(maxSpare)
		for i := range maxSpare {
			if i == odd {
				s.add(0, &header{}, long)
			} else {
				s.add(0, &header{}, long[:8])
			}
		}
		for _, a := range s.byPeer.listItems() {
			s.remove(a)
		}
	}
	held := 0
	for _, spare := range s.spare {
		for _, a := range spare {
			held += cap(a.body)
		}
	}
	require.Zero(t, s.bytes)
	require.Less(t, held, 2*len(long))
}
