package conntable

import "unsafe"

// These fail to compile unless the structs have the format's sizes, and Start has its place on every processor.
var (
	_ [HeaderSize]byte = [unsafe.Sizeof(Header{})]byte{}
	_ [RowSize]byte    = [unsafe.Sizeof(Row{})]byte{}
	_ [160]byte        = [unsafe.Offsetof(Row{}.Start)]byte{}
)

// The structs hold no pointers, and any bytes are a valid value of them.

// Bytes returns the header's own memory.
func (h *Header) Bytes() []byte { return (*[HeaderSize]byte)(unsafe.Pointer(h))[:] }

// RowBytes returns the rows' own memory.
func RowBytes(rows []Row) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(rows))), len(rows)*RowSize)
}

// Note returns the text of a listener's row, which says why it lacks the transport. It is empty if it has it.
func (r *Row) Note() []byte { return (*[RowSize]byte)(unsafe.Pointer(r))[unsafe.Offsetof(r.Remote):] }

// view divides a mapping of the file, which may reach beyond the file's end.
func view(mapping []byte) (*Header, []Row) {
	return (*Header)(unsafe.Pointer(&mapping[0])),
		unsafe.Slice((*Row)(unsafe.Pointer(&mapping[HeaderSize])), (len(mapping)-HeaderSize)/RowSize)
}
