package memory

// Retain is Hold for a caller that holds a already, and so succeeds even after Free.
func (a *Allocation) Retain() {
	if a != nil {
		a.state.Add(2)
	}
}
