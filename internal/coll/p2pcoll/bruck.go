package p2pcoll

import (
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// bruck is the state of the Bruck algorithm. In each round a rank sends one message to rank-distance,
// and distance doubles. Each message starts with a header, so a rank that completes has transitively
// compared its header with every other rank's.
//
// Block i is that of rank (c.Rank+i) mod c.Size.
type bruck struct {
	team *Team
	c    *transport.Call
	w    *transport.Waiter

	local, remote *header
	out, in       []byte // the payloads after local and remote
	table         []byte
}

type header struct {
	signature transport.Signature
	all       transport.Flags
	cacheID   uint64
}

const headerBytes = int(unsafe.Sizeof(header{}))

// bruckBlockBytes is the block below which copying it in each of log₂ p rounds costs less than a
// message of its own.
const bruckBlockBytes = 256

// getMaxPayloadBytes returns the maximum payload of a round. It depends only on ranks, so it is
// the same on every rank.
func getMaxPayloadBytes(ranks int) int { return max(transport.InlineBytes, ranks*bruckBlockBytes) }

// allocateBuffers allocates the headers, payloads and table for a team of size ranks, unless they fit.
func (r *bruck) allocateBuffers(ranks int) {
	n := getMaxPayloadBytes(ranks)
	if cap(r.table) >= n {
		return
	}
	words := memory.Of(make([]uint64, (3*n+2*headerBytes)/8))
	all := words.Host()
	r.local, r.out, all = (*header)(unsafe.Pointer(&all[0])), all[headerBytes:][:n], all[headerBytes+n:]
	r.remote, r.in, r.table = (*header)(unsafe.Pointer(&all[0])), all[headerBytes:][:n], all[headerBytes+n:]
}

// hasPayload reports whether messages still have payloads. They have none once a header has OnDevice set.
func (r *bruck) hasPayload() bool { return r.local.all&transport.OnDevice == 0 }

// getRankAtOffset returns (c.Rank+i) mod c.Size, for -c.Size < i < c.Size.
func (r *bruck) getRankAtOffset(i int) int {
	switch rank := r.c.Rank + i; {
	case rank < 0:
		return rank + r.c.Size
	case rank >= r.c.Size:
		return rank - r.c.Size
	default:
		return rank
	}
}

// runRound sends out[:sendBytes], and receives in[:recvBytes].
func (r *bruck) runRound(distance, sendBytes, recvBytes int) error {
	team, from := r.team, r.getRankAtOffset(distance)
	if !r.hasPayload() {
		sendBytes = 0
	}
	team.parts = append(team.parts[:0],
		transport.Part{Peer: r.getRankAtOffset(-distance), Send: true, Data: memory.At(unsafe.Pointer(r.local), headerBytes+sendBytes)},
		transport.Part{Peer: from, UpTo: true, Data: memory.At(unsafe.Pointer(r.remote), headerBytes+getMaxPayloadBytes(r.c.Size))})
	parts := team.parts
	team.parts = parts[:0]
	err := team.Exchanger.Exchange(r.w, parts)
	got := parts[1].Data.Bytes - headerBytes
	parts[0].Data.Ptr, parts[1].Data.Ptr = nil, nil
	if err != nil {
		return err
	}
	if got >= 0 && r.remote.signature != r.local.signature {
		return &transport.Mismatch{
			Ranks: [2]int{team.Ranks[r.c.Rank], team.Ranks[from]},
			Calls: [2]transport.Signature{r.local.signature, r.remote.signature},
		}
	}
	if r.remote.cacheID != r.local.cacheID {
		r.local.cacheID = 0
	}
	if r.local.all |= r.remote.all; got < 0 || r.hasPayload() && got != recvBytes {
		return fmt.Errorf("in a Bruck round, the payload from rank %d is %d bytes, expected %d", team.Ranks[from], got, recvBytes)
	}
	return nil
}

// runAllGather gives every rank the n bytes at the start of out of each rank that sends, back to back in out.
func (r *bruck) runAllGather(n int) error {
	c := r.c
	countBytes := func(ranks int) int {
		switch {
		case !c.Kind.Shape().FromRoot:
			return ranks * n
		case r.getOffsetOfRank(int(c.Root)) < ranks:
			return n
		}
		return 0
	}
	for distance := 1; distance < c.Size; distance *= 2 {
		ranks := min(distance, c.Size-distance)
		heldBytes, incomingBytes := countBytes(distance), countBytes(distance+ranks)-countBytes(distance)
		if err := r.runRound(distance, countBytes(ranks), incomingBytes); err != nil {
			return err
		}
		copy(r.out[heldBytes:], r.in[:incomingBytes])
	}
	return nil
}

func (r *bruck) getOffsetOfRank(rank int) int {
	if rank < r.c.Rank {
		rank += r.c.Size
	}
	return rank - r.c.Rank
}

// runAllToAll sends block i of the table, of n bytes, to rank c.Rank-direction*i.
// A block moves in the rounds whose distance is a set bit of i.
func (r *bruck) runAllToAll(n, direction int) error {
	table := r.table[:r.c.Size*n]
	for distance := 1; distance < r.c.Size; distance *= 2 {
		run, packed := distance*n, 0
		for at := run; at < len(table); at += 2 * run {
			packed += copy(r.out[packed:], table[at:min(at+run, len(table))])
		}
		if err := r.runRound(direction*distance, packed, packed); err != nil {
			return err
		}
		for at, in := run, r.in; at < len(table); at += 2 * run {
			in = in[copy(table[at:min(at+run, len(table))], in):]
		}
	}
	return nil
}

// indexPayloads points the team's payloads at the blocks in mem, which are stride bytes apart.
func (r *bruck) indexPayloads(mem []byte, stride int) []unsafe.Pointer {
	team := r.team
	if len(team.payloads) != r.c.Size {
		team.payloads = make([]unsafe.Pointer, r.c.Size)
	}
	for i := range team.payloads {
		team.payloads[r.getRankAtOffset(i)] = unsafe.Pointer(&mem[i*stride])
	}
	return team.payloads
}
