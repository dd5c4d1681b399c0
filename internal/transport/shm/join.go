package shm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// joinRequest comes with the rank's heap. It is JSON so that any two versions can tell each other apart.
type joinRequest struct {
	Mark       string
	Rank, Size int
	Cores      unix.CPUSet
}

// joinResponse comes with some of the rank's files: its liveness lock, and then each rank's heap.
type joinResponse struct {
	Error    string `json:",omitempty"`
	Lost     bool   `json:",omitempty"`
	Mismatch bool   `json:",omitempty"`
	Cores    int    `json:",omitempty"`
}

func (w *joinResponse) err() error {
	switch {
	case w.Lost:
		return fmt.Errorf("%w: %s", transport.ErrPeerLost, w.Error)
	case w.Mismatch:
		return fmt.Errorf("%w: %s", transport.ErrMismatch, w.Error)
	case w.Error != "":
		return errors.New(w.Error)
	}
	return nil
}

// maxFiles is the most descriptors that Linux passes with one message.
const maxFiles = 253

// Join connects to the bootstrap server at address, and waits for all ranks of the node.
func Join(ctx context.Context, address string, rank, size int) (_ *Node, err error) {
	defer func() { err = addDescriptorHint(err) }()
	conn, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: address})
	if err != nil {
		return nil, fmt.Errorf("connecting to the bootstrap server: %w", err)
	}
	defer conn.Close()
	if err := checkSameUser(conn); err != nil {
		return nil, err
	}
	file, err := heap.File()
	if err != nil {
		return nil, err
	}
	request := joinRequest{Mark: transport.GetProtocolID(), Rank: rank, Size: size}
	if unix.SchedGetaffinity(0, &request.Cores) != nil {
		request.Cores.Fill() // it fails only with more cores than the set holds
	}
	if err := sendMessage(conn, request, file); err != nil {
		return nil, fmt.Errorf("sending the join request to the bootstrap server: %w", err)
	}
	defer context.AfterFunc(ctx, func() {
		_ = conn.CloseWrite() // the server answers with the ranks that are missing
		_ = conn.SetReadDeadline(time.Now().Add(2 * wait.Tick))
	})()

	files, cores, err := receiveFiles(conn, 1+size)
	if err != nil {
		closeAll(files)
		if ctx.Err() != nil {
			err = fmt.Errorf("%w: %w", ctx.Err(), err)
		}
		return nil, err
	}
	s, err := openSegment(files[0], size)
	if err != nil {
		closeAll(files[1:])
		return nil, err
	}
	node := newNode(s, rank, files[1:], wait.NewPolicy(size, cores, false))
	node.releaseExitFutex = s.getRecord(rank).exitFutex.acquire()
	return node, nil
}

// addDescriptorHint names the limit if err is EMFILE.
func addDescriptorHint(err error) error {
	if errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("%w: raise ulimit -n", err)
	}
	return err
}

func receiveFiles(conn *net.UnixConn, n int) (files []int, cores int, err error) {
	for len(files) < n {
		var response joinResponse
		more, err := receiveMessage(conn, &response)
		switch files = append(files, more...); {
		case errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET):
			return files, 0, fmt.Errorf("%w: the bootstrap server has closed the connection", transport.ErrPeerLost)
		case err != nil:
			return files, 0, fmt.Errorf("reading the response of the bootstrap server: %w", err)
		case response.err() != nil:
			return files, 0, response.err()
		case len(more) == 0 || len(files) > n:
			return files, 0, fmt.Errorf("the bootstrap server sent %d descriptors, expected %d", len(files), n)
		}
		cores = max(cores, response.Cores)
	}
	return files, cores, nil
}

func closeAll(files []int) {
	for _, file := range files {
		unix.Close(file)
	}
}

func checkSameUser(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(controlErr, err); err != nil {
		return err
	}
	if int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("the job belongs to user %d, not to user %d", peer.Uid, os.Geteuid())
	}
	return nil
}

// sendMessage passes a message, with up to maxFiles descriptors.
func sendMessage(conn *net.UnixConn, message any, files ...int) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	var rights []byte
	if len(files) > 0 {
		rights = unix.UnixRights(files...)
	}
	// A user may have only ulimit -n descriptors in flight, so earlier ones may have to arrive first.
	for end := wait.Now() + 10*time.Second; ; time.Sleep(time.Millisecond) {
		if _, _, err = conn.WriteMsgUnix(text, rights, nil); !errors.Is(err, unix.ETOOMANYREFS) || wait.Now() > end {
			return err
		}
	}
}

// receiveMessage returns the descriptors that came with the message, each of them shared memory.
func receiveMessage(conn *net.UnixConn, message any) (files []int, err error) {
	text, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlBytes, flags, _, err := conn.ReadMsgUnix(text, control)
	if err != nil {
		return nil, err
	}
	if parts, err := unix.ParseSocketControlMessage(control[:controlBytes]); err == nil && len(parts) == 1 {
		files, _ = unix.ParseUnixRights(&parts[0])
	}
	if err = json.Unmarshal(text[:n], message); flags&unix.MSG_CTRUNC != 0 {
		err = fmt.Errorf("receiving the descriptors of the node's ranks: %w", unix.EMFILE)
	}
	for i := 0; i < len(files) && err == nil; i++ {
		err = heap.CheckFile(files[i])
	}
	if err != nil {
		closeAll(files)
		return nil, err
	}
	return files, nil
}
