package p2p

// Address is what a send and its receive have in common.
type Address struct {
	Context   uint64 // the communicator
	Lane, Tag uint32
}

// FirstPlanTag and the tags above it name plans. They all match each other, so that ranks which run
// different plans get an error, and do not wait for ever.
const FirstPlanTag = 3 << 30

func (a Address) makeKey(peer int) key {
	a.Tag = min(a.Tag, FirstPlanTag)
	return key{a, peer}
}

type key struct {
	Address
	peer int
}

// table is a hash table that keeps items of one key in order of arrival. Items carry their own
// nodes, so no operation allocates, and none slows down with the number of items.
type table[T any] struct {
	buckets []*node[T] // each the oldest of a circular list
	count   int
}

type node[T any] struct {
	key        key
	prev, next *node[T] // nil outside a table
	item       *T
}

const minBuckets = 64

func (t *table[T]) getBucket(k *key) **node[T] {
	const odd = 0x9e3779b97f4a7c15
	h := ((k.Context+uint64(k.peer)<<20)*odd + uint64(k.Lane)<<32 + uint64(k.Tag)) * odd
	return &t.buckets[(h>>32^h>>51)&uint64(len(t.buckets)-1)]
}

func (t *table[T]) add(n *node[T], k key, item *T) {
	if t.count++; t.count > len(t.buckets) {
		t.resize(max(4*len(t.buckets), minBuckets))
	}
	n.key, n.item = k, item
	t.link(n)
}

func (t *table[T]) link(n *node[T]) {
	head := t.getBucket(&n.key)
	if first := *head; first == nil {
		*head, n.prev, n.next = n, n, n
	} else {
		n.prev, n.next = first.prev, first
		n.prev.next, first.prev = n, n
	}
}

func (t *table[T]) resize(buckets int) {
	old := t.buckets
	t.buckets = make([]*node[T], buckets)
	for _, n := range old {
		if n != nil {
			n.prev.next = nil
		}
		for n != nil {
			next := n.next
			t.link(n)
			n = next
		}
	}
}

// findOldest returns the first item added under k, or nil.
func (t *table[T]) findOldest(k key) *T {
	if t.count == 0 {
		return nil
	}
	first := *t.getBucket(&k)
	for n := first; n != nil; {
		if n.key == k {
			return n.item
		}
		if n = n.next; n == first {
			break
		}
	}
	return nil
}

// remove does nothing to a node that is in no table.
func (t *table[T]) remove(n *node[T]) {
	if n.next == nil {
		return
	}
	switch head := t.getBucket(&n.key); {
	case n.next == n:
		*head = nil
	case *head == n:
		*head = n.next
	}
	n.prev.next, n.next.prev = n.next, n.prev
	n.prev, n.next = nil, nil
	if t.count--; t.count == 0 && len(t.buckets) > 16*minBuckets {
		t.buckets = nil
	}
}

// listItems returns a snapshot of all items.
func (t *table[T]) listItems() (all []*T) {
	for _, first := range t.buckets {
		for n := first; n != nil; {
			all = append(all, n.item)
			if n = n.next; n == first {
				break
			}
		}
	}
	return all
}
