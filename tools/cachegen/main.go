// Cachegen writes the assembly of internal/cache. Run it with go generate ./internal/cache
package main

import (
	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const lineBytes = 64

// eachLine runs body for each line of the parameter bytes, and advances the pointers.
func eachLine(body func(), pointers ...reg.Register) {
	left := build.Load(build.Param("bytes"), reg.RCX)
	build.Label("next")
	body()
	for _, p := range pointers {
		build.ADDQ(operand.U8(lineBytes), p)
	}
	build.SUBQ(operand.U8(lineBytes), left)
	build.JG(operand.LabelRef("next"))
}

func hint(name string, instruction func()) {
	build.TEXT(name, attr.NOSPLIT, "func(line uintptr, bytes int)")
	eachLine(instruction, build.Load(build.Param("line"), reg.RAX))
	build.RET()
}

func main() {
	build.ConstraintExpr("amd64,!purego")

	build.TEXT("relax", attr.NOSPLIT, "func()")
	build.PAUSE()
	build.RET()

	hint("fetch", func() { build.PREFETCHT0(operand.Mem{Base: reg.RAX}) })
	hint("claim", func() {
		build.Comment("PREFETCHW (AX), which Go's assembler lacks.")
		for _, b := range []operand.U8{0x0f, 0x0d, 0x08} {
			build.Instruction(&ir.Instruction{Opcode: "BYTE", Operands: []operand.Op{b}})
		}
	})

	build.TEXT("stream", attr.NOSPLIT, "func(dst, src uintptr, bytes int)")
	dst, src := build.Load(build.Param("dst"), reg.RDI), build.Load(build.Param("src"), reg.RSI)
	eachLine(func() {
		for offset := 0; offset < lineBytes; offset += 16 {
			part := build.XMM()
			build.MOVOU(operand.Mem{Base: src, Disp: offset}, part)
			build.MOVNTO(part, operand.Mem{Base: dst, Disp: offset})
		}
	}, dst, src)
	build.RET()

	build.TEXT("fence", attr.NOSPLIT, "func()")
	build.SFENCE()
	build.RET()

	build.Generate()
}
