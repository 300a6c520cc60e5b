package sdpwire

// A sizeFormat says how Header.Sizes packs the classes of a run of receives.
type sizeFormat struct {
	bits uint  // for each receive
	bufs int   // how many fit
	top  Class // the largest class
	// These have the lowest bit of each receive, and the third if there is one.
	ones, fours uint64
}

var (
	twoBits   = sizeFormat{bits: 2, bufs: MaxBufs, top: 3, ones: 0x5555555555555555}
	threeBits = sizeFormat{bits: 3, bufs: 21, top: 4, ones: 0o111111111111111111111, fours: 0o444444444444444444444}
)

// mask returns the bits that describe the first n receives.
func (f *sizeFormat) mask(n int) uint64 { return 1<<(f.bits*uint(n)) - 1 }

// skip drops the first n receives.
func (f *sizeFormat) skip(sizes uint64, n int) uint64 { return sizes >> (f.bits * uint(n)) }

func (f *sizeFormat) first(sizes uint64) Class { return Class(sizes & f.mask(1)) }

// anyAbove reports whether sizes holds a class larger than keep.
func (f *sizeFormat) anyAbove(sizes uint64, keep Class) bool {
	switch keep {
	case 0:
		return sizes != 0
	case 1:
		return sizes&^f.ones != 0
	case 2:
		return sizes&(sizes>>1)&f.ones|sizes&f.fours != 0
	case 3:
		return sizes&f.fours != 0
	}
	return sizes&f.fours&(sizes<<1|sizes<<2) != 0
}
