package staging

import (
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

const (
	// depth is how many windows are under way: one each in download, communication and upload.
	depth = 3
	// minWindow keeps the fixed cost of a copy, some 10 µs, below its time on the link.
	minWindow = 512 << 10
	// leastRoom is given to a window even if very many ranks then need more than the pool can lend.
	leastRoom = 512
	alignment = 128
)

// Pipeline runs one operation as a series of smaller ones on host memory: the same operation, on the
// same window of every block. Ranks whose memory is on the host go through the same windows with no
// copy, which keeps them in step. The zero value is ready for Begin, again after each Release.
type Pipeline struct {
	pool    *Pool
	gpu     *gpu.GPU // nil if this rank has no device memory in the operation
	call    *transport.Call
	group   transport.Team
	n       int // bytes of each block in a window
	windows int
	lease   lease
	inPlace bool // this rank's own block is where it belongs already

	window     transport.Call
	srcs, dsts []memory.Region
}

// Windows returns how many windows c takes, and their size in each block. It is the same on every rank.
func (p *Pool) Windows(c *transport.Call) (count, n int) {
	block, size := c.BlockBytes(), int(c.ElemSize)
	room := (p.slabBytes-alignment)/(depth*(c.SrcBlocks()+c.DstBlocks())) - alignment
	n = c.WindowBytes(min(max(room, leastRoom), max(block/8, minWindow)))
	n = min(max(n-n%size, size), block)
	return (block + n - 1) / n, n
}

// Overlaps reports whether an enqueued c needs nothing of its stream between its first and last
// phases, so that it can progress together with other operations on that stream.
func (p *Pool) Overlaps(c *transport.Call) bool {
	count, _ := p.Windows(c)
	return count <= depth
}

// Begin prepares for a call that all ranks have agreed to stage. Release must follow.
func (p *Pipeline) Begin(pool *Pool, g *gpu.GPU, c *transport.Call) {
	p.pool, p.gpu, p.call = pool, g, c
	p.windows, p.n = pool.Windows(c)
	if c.Flags&transport.OnDevice == 0 {
		p.gpu = nil
		return
	}
	var in, out memory.Region
	c.In(&in, c.Rank)
	c.Out(&out, c.Rank)
	p.inPlace = c.Reduction == nil && in.Bytes > 0 && memory.Same(&in, &out)
}

// borrow gets room for the windows from the pool, unless the pipeline has it or the pool has none.
func (p *Pipeline) borrow() (err error) {
	if p.lease.Bytes == 0 {
		p.lease, err = p.pool.lease(p.gpu.Device.Driver(), p.leaseBytes())
	}
	return err
}

func (p *Pipeline) leaseBytes() int { return alignment + min(p.windows, depth)*p.blocks()*p.pitch() }

// Release undoes Begin, once no stream and no peer can touch the operation.
func (p *Pipeline) Release() {
	if p.lease.Bytes > 0 {
		p.pool.release(p.lease)
	}
	clear(p.srcs)
	clear(p.dsts)
	*p = Pipeline{srcs: p.srcs[:0], dsts: p.dsts[:0]}
}

func (p *Pipeline) blocks() int { return p.call.SrcBlocks() + p.call.DstBlocks() }
func (p *Pipeline) pitch() int  { return heap.RoundUp(p.n, alignment) }

// part returns window k of a block, and the host memory that stands for it: itself, or its place in
// the lease. The src blocks are numbered first.
func (p *Pipeline) part(k, block int) (user, host memory.Region) {
	c := p.call
	if from := block - c.SrcBlocks(); from < 0 {
		c.Out(&user, block)
	} else if p.inPlace && from == min(c.Rank, c.DstBlocks()-1) {
		_, host = p.part(k, min(c.Rank, c.SrcBlocks()-1))
		return host, host
	} else {
		c.In(&user, from)
	}
	if user.Narrow(k*p.n, p.n); user.Bytes == 0 {
		return memory.Region{}, memory.Region{}
	}
	if !user.OnDevice() {
		return user, user
	}
	return user, p.lease.Window(alignment+(k%depth*p.blocks()+block)*p.pitch(), user.Bytes)
}

func (p *Pipeline) download(s driver.Stream, k int) error {
	for block := range p.call.SrcBlocks() {
		if user, host := p.part(k, block); user.OnDevice() {
			if err := memory.QueueCopy(s, &host, &user); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *Pipeline) upload(s driver.Stream, k int) error {
	for block := p.call.SrcBlocks(); block < p.blocks(); block++ {
		if user, host := p.part(k, block); user.OnDevice() {
			if err := memory.QueueCopy(s, &user, &host); err != nil {
				return err
			}
		}
	}
	return nil
}

// communicate runs window k on the host.
func (p *Pipeline) communicate(w *transport.Waiter, k int) error {
	c, window := p.call, &p.window
	*window = transport.Call{Signature: c.Signature, Reduction: c.Reduction, Rank: c.Rank, Size: c.Size}
	window.Count = min(p.n, c.BlockBytes()-k*p.n) / int(c.ElemSize)
	p.srcs, p.dsts = p.srcs[:0], p.dsts[:0]
	for block := range p.blocks() {
		if _, host := p.part(k, block); block < c.SrcBlocks() {
			p.srcs = append(p.srcs, host)
		} else {
			p.dsts = append(p.dsts, host)
		}
	}
	if c.Kind.Shape().SrcSplit {
		window.Srcs = p.srcs
	} else {
		window.Src = p.srcs[0]
	}
	if c.Kind.Shape().DstSplit {
		window.Dsts = p.dsts
	} else {
		window.Dst = p.dsts[0]
	}
	window.SetFlags()
	return transport.Do(p.group, w, window)
}
