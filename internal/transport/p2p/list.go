package p2p

// list is an intrusive doubly linked list. The zero value is empty.
type list[T any] struct {
	first, last *element[T]
	length      int
}

type element[T any] struct {
	prev, next *element[T]
	list       *list[T] // nil outside a list
	item       *T
}

// getFirst returns nil if the list is empty.
func (l *list[T]) getFirst() *T {
	if l.first == nil {
		return nil
	}
	return l.first.item
}

// moveToBack appends item, whose element is e, and removes it from any list that it was in.
func (l *list[T]) moveToBack(e *element[T], item *T) {
	e.remove()
	e.prev, e.list, e.item = l.last, l, item
	if l.last == nil {
		l.first = e
	} else {
		l.last.next = e
	}
	l.last = e
	l.length++
}

// remove does nothing to an element that is in no list.
func (e *element[T]) remove() {
	l := e.list
	if l == nil {
		return
	}
	if e.prev == nil {
		l.first = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		l.last = e.prev
	} else {
		e.next.prev = e.prev
	}
	e.prev, e.next, e.list = nil, nil, nil
	l.length--
}
