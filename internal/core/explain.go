package core

import (
	"fmt"
	"slices"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Route is comm.Route.
type Route struct {
	Transport              string
	Direct, Staged, Blocks bool
	Reason                 string
}

// String words the route, as in "staged over mpi (NO_GPU_REDUCE_OPS: ...)".
func (r Route) String() string {
	if r.Transport == "" {
		return "no route (" + r.Reason + ")"
	}
	route, suffix := coll.Host, ""
	if r.Direct {
		route = coll.Direct
	} else if r.Staged {
		route = coll.Staged
	}
	if r.Blocks && route != coll.Host {
		suffix = "; Enqueue blocks"
	}
	return fmt.Sprintf("%v over %s (%s)%s", route, r.Transport, r.Reason, suffix)
}

func newRoute(choice coll.Choice, all transport.Flags, caps *transport.Capabilities) Route {
	if choice.Route == coll.NCCL {
		caps = caps.NCCL
	}
	return Route{
		Transport: caps.Name, Direct: choice.Route == coll.Direct || choice.Route == coll.NCCL, Staged: choice.Route == coll.Staged,
		Blocks: choice.Blocks || all&(transport.Blocking|transport.OnHost) != 0, Reason: choice.Why,
	}
}

// Explain is comm.Comm.Explain.
func (c *Comm) Explain(op Op) Route {
	if p, ok := op.extra.(*Prepared); ok && p != nil && len(p.members) > 0 {
		if m := p.members[0]; m.choice.Entry != nil {
			return newRoute(m.choice, m.flags, m.team.Caps)
		}
		op = p.members[0].op
	}
	o := operation{comm: c.communicator}
	if err := o.describe(&op); err != nil {
		return Route{Reason: err.Error()}
	}
	for r := range o.call.Regions {
		if err := r.Mem.Err(); err != nil {
			return Route{Reason: o.getArgumentName(r) + ": " + err.Error()}
		}
		if r.OnDevice() && (r.Stream.Device().Info().NoStreamMemOps || c.job.Goroutines && !r.Stream.Device().Info().Isolated) {
			o.call.Flags |= transport.Blocking
		}
	}
	if o.plan != nil { // whose messages are packed on the device
		o.call.Flags &^= transport.Strided | transport.Unexportable
		if o.call.Operator == userOperator {
			o.call.Flags |= transport.Blocking
		}
	}
	return c.explain(&o.call.Signature, o.call.Flags, o.peer)
}

func (c *Comm) explain(s *transport.Signature, flags transport.Flags, peer int) Route {
	caps := &c.caps
	switch {
	case s.Kind.Message() && peer >= 0:
		caps = c.job.capsFor(c.ranks[peer])
	case c.lane != 0:
		caps = &c.laneCaps
	}
	choice := coll.Choose(coll.Query{Signature: *s, Size: c.Size(), Flags: flags, Caps: caps})
	if !c.job.mayStall.Load() && choice.Route != coll.NCCL {
		flags |= transport.Blocking
	}
	return newRoute(choice, flags, caps)
}

// Info is comm.Info.
type Info struct {
	Launcher string
	Settings []config.Setting
	MPI      *MPIInfo
	Routes   []Route // by transport.Class
}

// MPIInfo is comm.MPIInfo.
type MPIInfo struct {
	Name, Version, Path string
	Evidence            map[string]string
	Computes, Runs      map[string][]string
}

// Info is comm.Comm.Info.
func (c *Comm) Info() Info {
	j := c.job
	info := Info{Launcher: j.Launcher, Settings: slices.Clone(j.settings.List)}
	for _, s := range []transport.Signature{{Kind: transport.Send}, {Kind: transport.Broadcast}, {Kind: transport.AllReduce, Operator: reduceops.OpSum}} {
		s.Type = reduceops.TypeFloat32
		info.Routes = append(info.Routes, c.explain(&s, transport.OnDevice, AnySource))
	}
	if j.MPI == nil {
		return info
	}
	library := j.MPI.Capabilities()
	info.MPI = &MPIInfo{library.Name, library.Version, library.Path, map[string]string{
		transport.PointToPoint.String(): library.PointToPoint.Evidence,
		transport.Reductions.String():   library.Reductions.Evidence,
	}, map[string][]string{}, map[string][]string{}}
	for _, op := range reduceops.Operators() {
		for _, t := range reduceops.Types() {
			if library.Computes(t, op) {
				info.MPI.Computes[op.String()] = append(info.MPI.Computes[op.String()], t.String())
			}
			s := transport.Signature{Kind: transport.AllReduce, Type: t, Operator: op}
			if r := c.explain(&s, transport.OnDevice, AnySource); r.Direct && r.Transport != config.TransportSHM && r.Transport != config.TransportNCCL {
				info.MPI.Runs[op.String()] = append(info.MPI.Runs[op.String()], t.String())
			}
		}
	}
	return info
}
