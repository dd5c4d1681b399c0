package p2pcoll

import (
	"math/bits"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// inlineAlgorithm is how a call's payload is sent inline with its headers.
type inlineAlgorithm uint8

const (
	notInline           inlineAlgorithm = iota
	inlineAllGather                     // every rank gets all of every sender's src
	inlineAllToAll                      // every rank gets its own block of each src
	inlineReduceScatter                 // every rank gets and reduces its own slice of each src, and the results follow
)

func selectInlineAlgorithm(c *transport.Call) inlineAlgorithm {
	block, shape, capacity := c.BlockBytes(), c.Kind.Shape(), getMaxPayloadBytes(c.Size)
	fits := block <= capacity && block*c.Size <= capacity
	switch {
	case shape.FromRoot && (fits || !shape.SrcSplit && block <= capacity):
		return inlineAllGather
	case shape.SrcSplit && fits:
		return inlineAllToAll
	case fits && (!shape.Reduces || block*c.Size <= transport.InlineBytes || c.Count <= bits.Len(uint(c.Size))):
		return inlineAllGather
	case shape.Reduces && !shape.SrcSplit && getSliceBytes(c, c.Size) <= capacity/c.Size:
		return inlineReduceScatter
	}
	return notInline
}

// IsInline reports whether ExchangeHeaders finishes c where all ranks have host memory.
func IsInline(c *transport.Call) bool { return selectInlineAlgorithm(c) != notInline }

// ExchangeHeaders implements [transport.Team].
func (team *Team) ExchangeHeaders(w *transport.Waiter, c *transport.Call) (done bool, err error) {
	r := freelist.GetOrNew(&team.Scratch.bruckStates)
	r.allocateBuffers(c.Size)
	r.team, r.c, r.w, *r.local = team, c, w, header{*c.Header(), c.Flags, c.CacheID}
	block, algorithm := c.BlockBytes(), notInline
	if r.hasPayload() && block > 0 {
		algorithm = selectInlineAlgorithm(c)
	}
	switch algorithm {
	case inlineAllGather:
		err = r.runInlineAllGather(block)
	case inlineAllToAll:
		err = r.runInlineAllToAll(block)
	case inlineReduceScatter:
		err = r.runInlineReduceScatter(getSliceBytes(c, c.Size))
	default:
		err = r.runAllGather(0)
	}
	c.All, done = r.local.all, err == nil && (block == 0 || algorithm != notInline && r.hasPayload())
	c.CacheID = r.local.cacheID
	clear(team.payloads)
	r.team, r.c, r.w = nil, nil, nil
	team.Scratch.bruckStates.Put(r, maxIdleBruckStates)
	return done, err
}

func (r *bruck) runInlineAllGather(block int) error {
	c, n := r.c, block*r.c.PackedBlocks()
	if c.Sends(c.Rank) {
		c.Pack(nil, unsafe.Pointer(&r.out[0]), 0, block)
	}
	if err := r.runAllGather(n); err != nil || !r.hasPayload() {
		return err
	}
	if c.Kind.Shape().FromRoot {
		n = 0
	}
	c.CopyLocalBlock(0, block)
	r.team.packer.Unpack(c, r.indexPayloads(r.out, n), 0, block)
	return nil
}

func (r *bruck) runInlineAllToAll(block int) error {
	c := r.c
	var user memory.Region
	for i := range c.Size {
		c.Out(&user, r.getRankAtOffset(-i))
		user.Read(unsafe.Pointer(&r.table[i*block]), 0, block)
	}
	if err := r.runAllToAll(block, 1); err != nil || !r.hasPayload() {
		return err
	}
	payloads := r.indexPayloads(r.table, block)
	if c.Reduction != nil {
		c.Reduction.Combine(payloads[:1], payloads, c.Count)
		c.Dst.Write(payloads[0], 0, block)
		return nil
	}
	for from, payload := range payloads {
		c.In(&user, from)
		user.Write(payload, 0, block)
	}
	return nil
}

func (r *bruck) runInlineReduceScatter(n int) error {
	c := r.c
	for i := range c.Size {
		c.Src.Read(unsafe.Pointer(&r.table[i*n]), r.getRankAtOffset(-i)*n, n)
	}
	if err := r.runAllToAll(n, 1); err != nil || !r.hasPayload() {
		return err
	}
	own := max(min(n, c.BlockBytes()-c.Rank*n), 0)
	inputs, results, direction := r.indexPayloads(r.table, n), r.out, 1
	var err error
	if c.Kind.Shape().Prefix {
		computePrefixes(c, inputs, own)
		results, direction, err = r.table, -1, r.runAllToAll(n, -1)
	} else {
		c.Reduction.Combine([]unsafe.Pointer{unsafe.Pointer(&r.out[0])}, inputs, c.Elements(own))
		err = r.runAllGather(n)
	}
	for i := 0; i < c.Size && err == nil; i++ {
		c.Dst.Write(unsafe.Pointer(&results[i*n]), r.getRankAtOffset(direction*i)*n, n)
	}
	return err
}
