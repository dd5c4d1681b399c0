package sim

import (
	"fmt"
	"slices"
)

// touch runs work that reads or writes memory. The operands come outputs first.
func (q *queue) touch(w *work, args []span) error {
	switch w.call {
	case CallWriteWord:
		w.word.Store(w.value)
	case callLaunch:
		w.kernel(Kernel{q.context})
	case CallCombine:
		q.combine(w, args)
	case CallPermute:
		return permute(w, &args[0], &args[1], &args[2], &args[3])
	case CallAccumulate:
		return q.accumulate(w, &args[0], &args[1], args[2].indices(w.n), args[3].indices(w.n+1), &args[4])
	default:
		if args[1].region == nil {
			q.uploadPageable(w, &args[0], &args[1])
		} else {
			move(&args[0], &args[1], w.n)
		}
	}
	return nil
}

// uploadPageable lets the caller go once the source is read, and lands the last bytes after that,
// as CUDA's copy through its own staging buffer does.
func (q *queue) uploadPageable(w *work, dst, src *span) {
	var tail [64]byte
	head := max(w.n-len(tail), 0)
	move(dst, src, head)
	for i := head; i < w.n; i++ {
		tail[i-head] = src.from(i)[0]
	}
	q.mu.Lock()
	q.uploaded = w.ticket
	q.progress.Broadcast()
	delay := q.randomDelay()
	q.mu.Unlock()

	q.pause(delay)
	for i := head; i < w.n; i++ {
		dst.from(i)[0] = tail[i-head]
	}
}

// combine reduces one stretch at a time in which every operand is contiguous.
func (q *queue) combine(w *work, args []span) {
	pointers := q.pointers[:len(args)]
	for done, bytes := 0, w.n*w.size; done < bytes; {
		stretch := bytes - done
		for i := range args {
			pointers[i] = args[i].pointer(done)
			stretch = min(stretch, len(args[i].from(done)))
		}
		w.reduction.Combine(pointers[:w.dsts], pointers[w.dsts:], stretch/w.size)
		done += stretch
	}
}

func permute(w *work, dst, src, dstIndex, srcIndex *span) error {
	to, err := checkedIndices(dstIndex, w.n, dst, w.size)
	if err != nil {
		return fmt.Errorf("dstIndex: %w", err)
	}
	from, err := checkedIndices(srcIndex, w.n, src, w.size)
	if err != nil {
		return fmt.Errorf("srcIndex: %w", err)
	}
	for i := range w.n {
		copy(dst.from(indexAt(to, i) * w.size)[:w.size], src.from(indexAt(from, i) * w.size)[:w.size])
	}
	return nil
}

// checkedIndices returns n indices that are all elements of into, or nil if there is no index.
func checkedIndices(index *span, n int, into *span, size int) ([]uint32, error) {
	if index.region == nil {
		return nil, nil
	}
	indices := index.indices(n)
	return indices, into.checkIndices(indices, size)
}

func (s *span) checkIndices(indices []uint32, size int) error {
	if len(indices) == 0 {
		return nil
	}
	return s.check(product(int(slices.Max(indices))+1, size))
}

func indexAt(indices []uint32, i int) int {
	if indices == nil {
		return i
	}
	return int(indices[i])
}

var firstElement = []uint32{0}

func (q *queue) accumulate(w *work, dst, src *span, targets, starts []uint32, memberSpan *span) error {
	if err := dst.checkIndices(targets, w.size); err != nil {
		return fmt.Errorf("targets: %w", err)
	}
	if err := q.checkDistinct(targets); err != nil {
		return err
	}
	if !slices.IsSorted(starts) {
		return fmt.Errorf("the starts of the %d groups do not ascend", w.n)
	}
	if err := memberSpan.check(4 * int(starts[w.n])); err != nil {
		return fmt.Errorf("starts: %w", err)
	}
	members := memberSpan.indices(int(starts[w.n]))
	if err := src.checkIndices(members[starts[0]:], w.size); err != nil {
		return fmt.Errorf("members: %w", err)
	}

	q.mu.Lock()
	used := int(starts[w.n] - starts[0])
	q.counters.read(src, used*w.size)
	q.counters.read(memberSpan, used*4)
	q.mu.Unlock()

	if dst.width == 0 {
		w.reduction.CombineGroups(dst.pointer(0), src.pointer(0), targets, starts, members)
		return nil
	}
	for g, target := range targets {
		w.reduction.CombineGroups(dst.pointer(int(target)*w.size), src.pointer(0), firstElement, starts[g:g+2], members)
	}
	return nil
}

// checkDistinct refuses targets that two of a GPU's threads would race on.
func (q *queue) checkDistinct(targets []uint32) error {
	words := int(slices.Max(targets))/64 + 1
	q.targeted = slices.Grow(q.targeted[:0], words)[:words]
	clear(q.targeted)
	for _, target := range targets {
		word, bit := &q.targeted[target/64], uint64(1)<<(target%64)
		if *word&bit != 0 {
			return fmt.Errorf("target %d repeats", target)
		}
		*word |= bit
	}
	return nil
}
