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

// sweepInterval bounds how long an idle process can hold up the removal of a device.
// An operator will wait a second, and a stat each second costs nothing.
const sweepInterval = time.Second

// contexts tracks the devices that librdmacm has open.
//
// librdmacm opens a device for its first id, and keeps it open after the last. It
// closes a removed device only when it rescans, and a rescan that finds no device
// at all changes nothing. Until then the kernel cannot finish removing a software
// device. So once a removed device has no user, we close the two files behind its
// context ourselves. The library frees the context's memory when it next finds a
// new device.
//
// Only ids are told of a removal, so a timer checks sysfs for each open device that
// has no user. A timer, unlike a goroutine, leaves nothing running in between.
var contexts = struct {
	// closing is held for reading by every call in which librdmacm may close a
	// context. Otherwise sweep could replace descriptors whose numbers had just been
	// reused. The lock order is ID.mu, Manager.mu, closing, mu.
	closing sync.RWMutex

	mu      sync.Mutex
	devices map[handle]*Device
	timer   *time.Timer
	pending bool // the timer is set
}{devices: map[handle]*Device{}}

// acquireDevice returns the Device for a librdmacm context, and counts one more user.
func acquireDevice(context handle) *Device {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	d := contexts.devices[context]
	// With no user, the context may have been freed and its address reused.
	if d == nil || d.users == 0 && (d.err != nil || d.info != sysContext(context) || !d.stillOpen()) {
		d = newDevice(context)
		for key, old := range contexts.devices {
			if old.users == 0 && old.info.cmdFD == d.info.cmdFD {
				delete(contexts.devices, key)
			}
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
	d.inline, d.spacer = newInlineSizer(d.attr.vendor), newSpacer(d.attr.vendor)
	d.sysEntry, _ = os.Stat(d.info.sysPath)
	return d
}

// retain counts one more user of a device that already has one.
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

// stillOpen reports whether the context's descriptor still refers to the same file.
func (d *Device) stillOpen() bool {
	file, err := sysFileID(d.info.cmdFD)
	return err == nil && file == d.cmdFile
}

// gone reports whether the kernel has begun to remove the device.
func (d *Device) gone() bool {
	if d.removed.Load() {
		return true
	}
	entry, err := os.Stat(d.info.sysPath)
	if errors.Is(err, fs.ErrNotExist) {
		// The class folder outlives its devices. If it is missing too, sysfs is merely
		// out of sight, as after a chroot. Closing a live device could not be undone.
		_, err = os.Stat(filepath.Dir(d.info.sysPath))
		return err == nil
	}
	return err == nil && d.sysEntry != nil && !os.SameFile(entry, d.sysEntry)
}

// sweep closes the removed devices that have no user.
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
		d.closeContext()
	}
}

func (d *Device) closeContext() {
	contexts.closing.Lock()
	defer contexts.closing.Unlock()
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	if d.users > 0 || contexts.devices[d.context] != d {
		return
	}
	if d.err == nil && d.stillOpen() && sysReplaceWithNull(d.info.asyncFD, d.info.cmdFD) != nil {
		return // out of descriptors: the next sweep tries again
	}
	delete(contexts.devices, d.context)
}
