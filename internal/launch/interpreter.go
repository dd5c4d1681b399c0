package launch

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// explainExecError names the interpreter if it caused err, since execve reports an interpreter's errno
// as the program's.
func explainExecError(program string, err error) error {
	if errors.Is(err, unix.ENOEXEC) {
		return fmt.Errorf("%w: it is neither an executable for this machine nor a script with a #! line", err)
	}
	const maxDepth = 5 // the kernel's limit on nested interpreters
	for path, depth := program, 0; depth < maxDepth; depth++ {
		if accessErr := unix.Access(path, unix.X_OK); accessErr != nil && depth > 0 {
			// accessErr is not wrapped: ENOENT would select StatusNotFound, and the program exists.
			return fmt.Errorf("%s: interpreter %q: %s", program, path, accessErr.Error())
		} else if path = readInterpreter(path); accessErr != nil || path == "" {
			break
		}
	}
	return err
}

// readInterpreter returns the path in a script's #! line or in an ELF file's PT_INTERP, or "".
func readInterpreter(path string) string {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0) // a FIFO must not block
	if err != nil {
		return ""
	}
	defer file.Close()
	if binary, err := elf.NewFile(file); err == nil {
		index := slices.IndexFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
		if index < 0 {
			return ""
		}
		text, _ := io.ReadAll(io.LimitReader(binary.Progs[index].Open(), unix.PathMax))
		return unix.ByteSliceToString(text)
	}
	header := make([]byte, 256) // as much as the kernel reads
	byteCount, _ := file.ReadAt(header, 0)
	line, isScript := bytes.CutPrefix(header[:byteCount], []byte("#!"))
	if !isScript {
		return ""
	}
	interpreter := strings.TrimLeft(string(line), " \t") + "\n"
	return interpreter[:strings.IndexAny(interpreter, " \t\n")]
}
