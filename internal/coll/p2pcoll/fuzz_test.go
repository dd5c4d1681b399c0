package p2pcoll_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// corruptingExchanger answers each message with the same one, changed in length and with some bits flipped.
type corruptingExchanger struct {
	extraBytes int
	flips      []byte
}

func (f corruptingExchanger) Exchange(_ *transport.Waiter, parts []transport.Part) error {
	var sent []byte
	for i := range parts {
		part := &parts[i]
		if part.Send {
			sent = part.Data.Host()
			continue
		}
		if part.UpTo {
			part.Data.Narrow(0, len(sent)+f.extraBytes)
		}
		got := part.Data.Host()
		copy(got, sent)
		for i, flip := range f.flips[:min(len(got), len(f.flips))] {
			got[i] ^= flip
		}
	}
	return nil
}

// FuzzHeaders requires that no header or length from a peer makes a collective write outside dst.
func FuzzHeaders(f *testing.F) {
	for kind := transport.Barrier; kind <= transport.ExclusiveScan; kind++ {
		for _, count := range []uint16{1, 3000} {
			for _, extraBytes := range []int16{0, -1, 1, -30000} {
				f.Add(uint8(kind), count, extraBytes, []byte(nil))
			}
			for at := 0; at < 48; at += 8 {
				f.Add(uint8(kind), count, int16(0), append(make([]byte, at), 0xff))
			}
		}
	}
	sum, err := reduceops.Sum[int32]().Reduction()
	require.NoError(f, err)
	var scratch p2pcoll.Scratch
	defer scratch.Close()
	f.Fuzz(func(t *testing.T, kind uint8, count uint16, extraBytes int16, flips []byte) {
		const size, guard = 4, 256
		c := transport.Call{Rank: 1, Size: size, Signature: transport.Signature{Count: int(count), ElemSize: 4, Kind: transport.Kind(kind)}}
		if !c.Kind.Collective() {
			return
		}
		if c.Kind.Shape().Reduces {
			c.Reduction = sum
		}
		n := c.BlockBytes() * c.DstBlocks()
		dst := make([]byte, n+2*guard)
		c.Src, c.Dst = memory.Of(bytes.Repeat([]byte{1}, c.BlockBytes()*c.SrcBlocks())), memory.Of(dst[guard:][:n])
		c.SetFlags()
		team := p2pcoll.Team{Exchanger: corruptingExchanger{int(extraBytes), flips}, Ranks: []int{0, 1, 2, 3}, Scratch: &scratch}
		_, _ = team.ExchangeHeaders(new(transport.Waiter), &c)
		clear(dst[guard:][:n])
		require.Equal(t, len(dst), bytes.Count(dst, []byte{0}), "memory outside dst was written")
	})
}
