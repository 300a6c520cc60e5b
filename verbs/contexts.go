package verbs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// librdmacm opens a device for its first id and keeps it open with none. It
// closes a removed one only when it rescans, and a rescan that finds no device at
// all changes nothing. Meanwhile the kernel cannot finish removing a software
// device. So once a removed device has no user, we close the two files behind its
// context ourselves, and leave the shell for the library to free when it meets a
// new device.
//
// Only ids hear of a removal. An open device with no user is therefore looked up
// in sysfs now and then, from a timer, so that no goroutine stays behind.
const sweepInterval = time.Second

var contexts struct {
	// closing is shared by every call in which librdmacm may close a context,
	// lest sweep sever descriptors whose numbers have just been reused. Lock
	// order: ID.mu, Manager.mu, closing, mu.
	closing sync.RWMutex

	mu      sync.Mutex
	devices map[handle]*Device
	timer   *time.Timer
	pending bool // the timer is set
}

// adopt returns the Device of an id's context, with one more user.
func adopt(context handle) *Device {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	d := contexts.devices[context]
	// With no user, the context may have been freed and its address reused.
	if d == nil || d.users == 0 && (d.err != nil || d.info != sysContext(context) || !d.open()) {
		d = newDevice(context)
		for key, old := range contexts.devices {
			if old.users == 0 && old.info.cmdFD == d.info.cmdFD {
				delete(contexts.devices, key)
			}
		}
		if contexts.devices == nil {
			contexts.devices = make(map[handle]*Device)
		}
		contexts.devices[context] = d
	}
	d.users++
	return d
}

func newDevice(context handle) *Device {
	d := &Device{context: context, info: sysContext(context)}
	if d.attr, d.err = sysQueryDevice(context); d.err == nil {
		d.cmdFile, d.err = sysFileID(d.info.cmdFD)
	}
	d.inline = newInlineLadder(d.attr.vendor)
	d.sysEntry, _ = os.Stat(d.info.sysPath)
	return d
}

// retain adds a user to a device that has one.
func (d *Device) retain() error {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	switch {
	case d.users == 0:
		return os.ErrClosed
	case d.err != nil:
		return d.err
	case d.removed.Load():
		return syscall.ENODEV
	}
	d.users++
	return nil
}

func (d *Device) release() {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	if d.users--; d.users > 0 {
		return
	}
	if d.removed.Load() {
		scheduleSweep(0)
	} else if !contexts.pending {
		scheduleSweep(sweepInterval)
	}
}

func scheduleSweep(after time.Duration) {
	contexts.pending = true
	if contexts.timer == nil {
		contexts.timer = time.AfterFunc(after, sweep)
	} else {
		contexts.timer.Reset(after)
	}
}

// open tells whether the context's descriptor is still the file that it was.
func (d *Device) open() bool {
	file, err := sysFileID(d.info.cmdFD)
	return err == nil && file == d.cmdFile
}

// gone tells whether the kernel has begun to remove the device.
func (d *Device) gone() bool {
	if d.removed.Load() {
		return true
	}
	entry, err := os.Stat(d.info.sysPath)
	if errors.Is(err, fs.ErrNotExist) {
		// The class outlives its devices. Without it we have only lost sight of
		// sysfs, as after a chroot, and severing a live device is for good.
		_, err = os.Stat(filepath.Dir(d.info.sysPath))
		return err == nil
	}
	if err != nil {
		return false
	}
	return d.sysEntry != nil && !os.SameFile(entry, d.sysEntry)
}

// sweep lets go of the removed devices that have no user.
func sweep() {
	var gone []*Device
	contexts.mu.Lock()
	contexts.pending = false
	for _, d := range contexts.devices {
		if d.users > 0 {
			continue
		}
		scheduleSweep(sweepInterval)
		if d.gone() {
			gone = append(gone, d)
		}
	}
	contexts.mu.Unlock()
	for _, d := range gone {
		d.letGo()
	}
}

func (d *Device) letGo() {
	contexts.closing.Lock()
	defer contexts.closing.Unlock()
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	if d.users > 0 || contexts.devices[d.context] != d {
		return
	}
	if d.err == nil && d.open() && sysSever(d.info.asyncFD, d.info.cmdFD) != nil {
		return // out of descriptors: the next sweep tries again
	}
	delete(contexts.devices, d.context)
}
