package mpi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
)

// Awareness is the user's GPUCOMM_GPU_AWARE setting.
type Awareness uint8

// The settings.
const (
	AwareAuto Awareness = iota
	AwareAll
	AwareNoReduceOps
	AwareNo
)

// DeviceContext makes the rank's CUDA context current. Enter and Leave come in pairs, one pair at
// a time, on a thread that stays locked between them.
type DeviceContext interface {
	// Enter makes the context current on the calling thread.
	Enter() error
	// Leave puts back the context that was current before.
	Leave()
}

// Config says how to join an MPI job. The zero value suits any launcher.
type Config struct {
	// Library is the path of the MPI library, or "" for the launcher's own.
	Library string
	// FortranComm, unless nil, is the MPI_Comm_c2f of a communicator of the running MPI program.
	// The program keeps MPI_Init and MPI_Finalize, and Library is ignored.
	FortranComm *int
	// Awareness is the user's setting.
	Awareness Awareness
	// Device, unless nil, opens the rank's GPU. It is called at most once, and only if device pointers
	// may reach the library: before MPI_Init where that can be told, since UCX picks its network card
	// by the current GPU. It returns nil if the device needs no context. Its error does not fail Open,
	// but rules out device pointers and appears in the evidence.
	Device func(Launch) (DeviceContext, error)
}

// initCalled is set for good when this package calls MPI_Init, which a process may do only once.
var initCalled atomic.Bool

var errSecondOpen = errors.New("mpi: this process has joined its MPI job before, and MPI can be initialised only once; keep the first communicator open and split it")

// Open joins the MPI job, together with all its other ranks. With no launcher the world has one rank.
// If ctx ends first, MPI is left as it is and the process should exit.
func Open(ctx context.Context, config Config) (*World, error) {
	if errLeftOut != nil {
		return nil, errLeftOut
	}
	if ctx.Err() != nil {
		return nil, fmt.Errorf("mpi: %w", context.Cause(ctx))
	}
	s := &session{config: config}
	if err := s.prepare(); err != nil {
		return nil, err
	}
	w := s.world
	opened := make(chan error, 1)
	signals := saveSignals()
	go s.run(opened)
	select {
	case err := <-opened:
		if err != nil {
			return nil, err
		}
	case <-ctx.Done():
		signals.restore()
		w.finish <- false
		return nil, fmt.Errorf("mpi: waiting for the other ranks to join: %w", context.Cause(ctx))
	}
	if err := w.agreeOnAwareness(ctx, config.Awareness); err != nil {
		return nil, err
	}
	return w, nil
}

// agreeOnAwareness closes the world on every rank if any has a setting that would crash it.
func (w *World) agreeOnAwareness(ctx context.Context, setting Awareness) error {
	refuses := []byte{0}
	if setting == AwareAll && w.capabilities.AllCrashes != "" {
		refuses[0] = 1
	}
	all, err := w.AllGather(ctx, refuses)
	if err != nil {
		return errors.Join(err, w.Close(false))
	}
	const refusal = "mpi: GPUCOMM_GPU_AWARE=all would crash, so use auto"
	switch rank := slices.Index(all, 1); {
	case rank < 0:
		return nil
	case refuses[0] == 1:
		err = fmt.Errorf("%s: %s", refusal, w.capabilities.AllCrashes)
	default:
		err = fmt.Errorf("%s: rank %d has that setting", refusal, rank)
	}
	return errors.Join(err, w.Close(true))
}

// session is the state of the goroutine that initialises and finalises MPI.
type session struct {
	config      Config
	launch      Launch
	world       *World
	info        libraryInfo
	deviceAsked bool
	noDevice    string // why the rank has no CUDA context
}

func (s *session) ownsMPI() bool { return s.config.FortranComm == nil }

// prepare does all that needs no other rank.
func (s *session) prepare() (err error) {
	if s.launch, err = Detect(); err != nil {
		return err
	}
	if s.ownsMPI() {
		if err := s.launch.checkPlugin(os.Getenv); err != nil {
			return err
		}
		if initCalled.Load() {
			return errSecondOpen
		}
	}
	l, err := load(s.config, s.launch, os.Getenv)
	if err != nil {
		return err
	}
	s.world = &World{lib: l, finish: make(chan bool, 1), finished: make(chan error, 1)}
	if err := s.checkState(); err != nil {
		return errors.Join(err, unmapValue(l.out))
	}
	insists := s.config.Awareness == AwareAll || s.config.Awareness == AwareNoReduceOps
	if insists || l.mayTakeDevice(os.Getenv) {
		s.openDevice()
	}
	return nil
}

// checkState makes sure that MPI is running if it is to be joined, and untouched if not.
func (s *session) checkState() error {
	l := s.world.lib
	initialized, err1 := l.queryInt("MPI_Initialized", l.initialized)
	finalized, err2 := l.queryInt("MPI_Finalized", l.finalized)
	switch {
	case err1 != nil || err2 != nil:
		return errors.Join(err1, err2)
	case finalized != 0:
		return errors.New("mpi: this process has called MPI_Finalize, and MPI can be initialised only once")
	case s.ownsMPI() && initialized != 0:
		return errors.New("mpi: the program has initialised MPI itself, so join it through a Fortran communicator handle (MPI_Comm_c2f)")
	case s.ownsMPI() && initCalled.Swap(true):
		return errSecondOpen
	case s.ownsMPI():
		return nil
	case initialized == 0:
		return errors.New("mpi: cannot join a communicator before the program has called MPI_Init_thread with MPI_THREAD_MULTIPLE")
	}
	level, err := l.queryInt("MPI_Query_thread", l.queryThread)
	if err == nil && level < int(l.constant[threadMultiple]) {
		err = errors.New("mpi: joining a running MPI program needs MPI_THREAD_MULTIPLE; have the program ask MPI_Init_thread for it")
	}
	return err
}

func (s *session) openDevice() {
	if s.deviceAsked || s.config.Device == nil {
		return
	}
	s.deviceAsked = true
	if s.config.Awareness == AwareNo {
		s.noDevice = "GPUCOMM_GPU_AWARE=no keeps it from MPI"
	} else if device, err := s.config.Device(s.launch); err != nil {
		s.noDevice = err.Error()
	} else {
		s.world.device = device
	}
}

// run holds one thread from MPI_Init to MPI_Finalize, as the standard requires.
func (s *session) run(opened chan<- error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	w := s.world
	err := s.runGuarded(s.connect)
	if err == nil {
		s.resolveDevice()
	}
	opened <- err
	if err != nil {
		return
	}
	if <-w.finish {
		if s.ownsMPI() {
			err = s.runGuarded(s.finalize)
		}
		err = errors.Join(err, unmapValue(w.frames.memory), unmapValue(w.lib.out))
	}
	w.finished <- err
}

// runGuarded runs f with the CUDA context current, and undoes what it does to signal handlers.
func (s *session) runGuarded(f func() error) error {
	defer saveSignals().restore()
	if err := s.world.enterDevice(); err != nil {
		return err
	}
	defer s.world.leaveDevice()
	return f()
}

func (s *session) finalize() error {
	if code := s.world.lib.finalize.Int(); code != 0 {
		return &Error{Call: "MPI_Finalize", Code: int(code), Text: fmt.Sprint("error ", code)} // too late to ask for the text
	}
	if l := s.world.lib; l.name != nameOpenMPI {
		l.runExitHandlers()
	}
	return nil
}

func (s *session) connect() error {
	w, l := s.world, s.world.lib
	parent, err := s.parentComm()
	if err != nil {
		return err
	}
	if w.comm, err = l.getHandleResult("MPI_Comm_dup", l.commDup.Int(parent, l.handleOut())); err != nil {
		return err
	}
	if err := l.returnErrors(w.comm); err != nil {
		return err
	}
	if w.rank, err = l.queryInt("MPI_Comm_rank", l.commRank, w.comm); err != nil {
		return err
	}
	if w.size, err = l.queryInt("MPI_Comm_size", l.commSize, w.comm); err != nil {
		return err
	}
	if err := s.launch.checkSize(w.size, l.String()); err != nil && s.ownsMPI() {
		l.commFree.Int(l.handleIn(w.comm))
		return errors.Join(err, s.finalize())
	}
	s.info = l.queryLibraryInfo(os.Getenv)
	return w.frames.open(l, w.comm, w.rank, w.size)
}

// resolveDevice decides the capabilities, and keeps the CUDA context only if device pointers may come.
func (s *session) resolveDevice() {
	w := s.world
	if detectCapabilities(s.info).PointToPoint.Device {
		s.openDevice()
	} else if s.config.Awareness == AwareAuto {
		w.device = nil
	}
	s.info.noDevice = s.noDevice
	w.capabilities = detectCapabilities(s.info)
	w.capabilities.Path = w.lib.path
}

// parentComm returns the communicator to duplicate, initialising MPI if that is this package's job.
func (s *session) parentComm() (uintptr, error) {
	l := s.world.lib
	if !s.ownsMPI() {
		return l.fromFortran(*s.config.FortranComm)
	}
	const isolated = "OMPI_MCA_ess_singleton_isolated" // or Open MPI 4 starts a daemon for a world of one
	if !s.launch.Launched() && l.name == nameOpenMPI && os.Getenv(isolated) == "" {
		_ = os.Setenv(isolated, "1")
		defer func() { _ = os.Unsetenv(isolated) }()
	}
	required := threadSerialized
	if l.needsThreadMultiple() {
		required = threadMultiple
	}
	level, err := l.queryInt("MPI_Init_thread", l.initThread, 0, 0, l.constant[required])
	if err != nil {
		return 0, err
	}
	if level < int(l.constant[required]) {
		return 0, errors.Join(fmt.Errorf("mpi: %s does not offer %s", l, constants[required].c), s.finalize())
	}
	// Errors that belong to no communicator are raised on one of these two.
	return l.constant[commWorld], errors.Join(l.returnErrors(l.constant[commWorld]), l.returnErrors(l.constant[commSelf]))
}

func (l *library) returnErrors(comm uintptr) error {
	return l.check("MPI_Comm_set_errhandler", l.setErrhandler.Int(comm, l.constant[errorsReturn]))
}

// fromFortran converts a handle, and rejects what it can, since the program's error handler is likely to abort.
func (l *library) fromFortran(handle int) (uintptr, error) {
	var comm uintptr
	switch {
	case handle != int(int32(handle)) && handle != int(uint32(handle)):
	case l.abi == abiOpenMPI:
		comm = cFunc(l.lookup("MPI_Comm_f2c")).Call(uintptr(handle))
	case l.abi == abiStandard:
		comm = cFunc(l.lookup("MPI_Comm_fromint")).Call(uintptr(handle))
	case uint32(handle)>>26&0xf == 1 && uint32(handle)>>30 != 0: // MPICH's bits for the kind of object, and for a live one
		comm = uintptr(uint32(handle))
	}
	if comm == 0 || comm == l.constant[commNull] {
		return 0, fmt.Errorf("mpi: %d is not the Fortran handle of a communicator in %s", handle, l.title())
	}
	inter, err := l.queryInt("MPI_Comm_test_inter", l.commTestInter, comm)
	if err == nil && inter != 0 {
		err = fmt.Errorf("mpi: communicator %d is an intercommunicator; pass the result of MPI_Intercomm_merge", handle)
	}
	return comm, err
}
