package p2p

import (
	"fmt"
	"slices"
	"time"
	"unsafe"
)

// Flow control is by credit. A sender is charged for the first frame of each message, and queues its
// sends while its credit is used up. The receiver returns credit as it takes frames from the link,
// unless the unexpected queue is half full and nothing here waits for that sender.

// getCreditWindow returns a sender's initial credit for each peer. It depends only on jobSize, so that
// both ends agree, and keeps all windows together well below the default limit of the unexpected queue.
func getCreditWindow(jobSize int) int { return min(max(64<<20/jobSize, 16<<10), 2<<20) }

// getCharge returns the credit for a first frame, which is its size in the unexpected queue.
func getCharge(bodyBytes int) int { return unexpectedMessageBytes + bodyBytes }

// reserveFirst is reserve for the first frame of a message, which needs credit.
func (p *peer) reserveFirst(bodyBytes int) (h *header, body unsafe.Pointer) {
	if p.credit <= 0 {
		return nil, nil
	}
	if h, body = p.reserve(bodyBytes); h != nil {
		p.credit -= getCharge(bodyBytes)
	}
	return h, body
}

// countReceived notes the first frame of a message from p.
func (e *Engine) countReceived(p *peer, bodyBytes int) {
	before := p.creditOwed
	if p.creditOwed += getCharge(bodyBytes); before < e.creditThreshold && p.creditOwed >= e.creditThreshold {
		e.creditors = append(e.creditors, p)
		e.returnCredit()
	}
}

func (e *Engine) returnCredit() {
	e.creditors = slices.DeleteFunc(e.creditors, func(p *peer) bool {
		// An awaited sender's queued sends may precede the awaited message. Each such return needs a newer wait.
		isThrottled := e.isThrottled(p)
		if isThrottled && !e.config.Control.IsAwaited(p.rank, p.exemptedAt) {
			return false
		}
		h, _ := p.reserve(0)
		if h == nil {
			return false
		}
		*h, p.creditOwed = header{kind: frameCredit, bytes: p.creditOwed}, 0
		if e.commit(p); isThrottled {
			p.exemptedAt = time.Now().UnixNano()
		}
		return true
	})
	e.flushLater()
}

func (e *Engine) isThrottled(p *peer) bool {
	return e.unexpected.bytes > e.config.MaxUnmatched/2 && p.postedCount+e.anyCount == 0 && p.backlog.length == 0 &&
		e.config.Control != nil
}

// handleOverflow aborts the communicator with the most bytes in the unexpected queue, and drops them.
func (e *Engine) handleOverflow() {
	bytesByContext := map[uint64]int{}
	var largest *unexpectedMessage
	all := e.unexpected.byPeer.listItems()
	for _, a := range all {
		context := a.header.Context
		if bytesByContext[context] += getCharge(len(a.body)); largest == nil || bytesByContext[context] > bytesByContext[largest.header.Context] {
			largest = a
		}
	}
	context := largest.header.Context
	err := fmt.Errorf("rank %d: unexpected queue size=%d exceeds the limit of %d bytes (one of its messages: source=%d, tag=%d)",
		e.config.Rank, e.unexpected.bytes, e.config.MaxUnmatched, largest.rank, largest.header.Tag)
	if e.config.Control == nil {
		e.failEngine(err)
		return
	}
	remoteRanks, cause := e.config.Control.AbortContext(context, err)
	for _, rank := range remoteRanks {
		e.controlQueue = append(e.controlQueue, controlMessage{rank: rank, kind: frameAbort, context: context, body: cause})
	}
	e.overflowed, e.nextSweep = append(e.overflowed, context), 0
	for _, a := range all {
		if a.header.Context == context {
			e.unexpected.remove(a)
		}
	}
}
