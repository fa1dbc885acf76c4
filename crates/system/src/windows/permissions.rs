//! Folders that only their owner reads. Windows checks a file's own access list and not its folder's, so a private
//! folder has an entry that all below it inherits. The system and the administrators count as root does on Linux.

use std::ffi::c_void;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::ptr;

use windows_sys::Win32::Foundation::{FALSE, LocalFree, TRUE};
use windows_sys::Win32::Security::Authorization::{GetSecurityInfo, SE_FILE_OBJECT, SetSecurityInfo};
use windows_sys::Win32::Security::{
    ACCESS_ALLOWED_ACE, ACE_HEADER, ACL, ACL_REVISION, AddAccessAllowedAceEx, CONTAINER_INHERIT_ACE,
    DACL_SECURITY_INFORMATION, EqualSid, GetAce, GetTokenInformation, InitializeAcl, InitializeSecurityDescriptor,
    IsWellKnownSid, OBJECT_INHERIT_ACE, OWNER_SECURITY_INFORMATION, PROTECTED_DACL_SECURITY_INFORMATION, PSID,
    SE_DACL_PROTECTED, SECURITY_ATTRIBUTES, SECURITY_DESCRIPTOR, SetSecurityDescriptorControl,
    SetSecurityDescriptorDacl, SetSecurityDescriptorOwner, TOKEN_QUERY, TOKEN_USER, TokenUser,
    WinBuiltinAdministratorsSid, WinLocalSystemSid,
};
use windows_sys::Win32::Storage::FileSystem::{
    CreateDirectoryW, FILE_ALL_ACCESS, FILE_FLAG_BACKUP_SEMANTICS, FILE_GENERIC_READ, GetVolumeInformationByHandleW,
    WRITE_DAC,
};
use windows_sys::Win32::System::SystemServices::{
    ACCESS_ALLOWED_ACE_TYPE, ACCESS_DENIED_ACE_TYPE, FILE_PERSISTENT_ACLS, SECURITY_DESCRIPTOR_REVISION,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use super::{check, owned, size, wide};

/// Aligned room for a header and one security identifier, which has at most 68 bytes.
type Room = [u64; 16];

/// Makes a folder that only this user can enter. One that is another's is refused, since its files could be forged.
pub fn private_folder(folder: &Path) -> io::Result<()> {
    let user = User::current()?;
    if !folder.is_dir() {
        create(folder, &user)?;
    }
    let opened = open(folder, FILE_GENERIC_READ)?;
    if !keeps_permissions(&opened)? {
        return Err(io::Error::other("its disk keeps no permissions, so any user could read it"));
    }
    match Security::of(&opened)? {
        found if !found.is_owned_by(&user) => Err(io::Error::other("it is another user's")),
        found if found.admits_others_than(&user) => restrict(folder, &user),
        _ => Ok(()),
    }
}

/// Options to read and write a file in a [`private_folder`], so that only this user can open it.
pub fn private_file() -> OpenOptions {
    File::options().read(true).write(true).clone()
}

fn open(folder: &Path, access: u32) -> io::Result<File> {
    File::options().access_mode(access).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(folder)
}

/// FAT and exFAT do not.
fn keeps_permissions(folder: &File) -> io::Result<bool> {
    let mut flags = 0;
    let handle = folder.as_raw_handle();
    // SAFETY: the folder is open, and what is not wanted may be null.
    check(unsafe {
        GetVolumeInformationByHandleW(
            handle,
            ptr::null_mut(),
            0,
            ptr::null_mut(),
            ptr::null_mut(),
            &mut flags,
            ptr::null_mut(),
            0,
        )
    })?;
    Ok(flags & FILE_PERSISTENT_ACLS != 0)
}

/// The folder is private from its first moment. It is the user's even if they run as an administrator now.
fn create(folder: &Path, user: &User) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let (parent, name) = folder.parent().zip(folder.file_name()).ok_or(ErrorKind::NotFound)?;
    fs::create_dir_all(parent)?;
    // A canonical path may be longer than 260 characters.
    let path = wide(parent.canonicalize()?.join(name));
    let list = user.access_list()?;
    let mut descriptor = SECURITY_DESCRIPTOR::default();
    let descriptor = (&raw mut descriptor).cast();
    let attributes = SECURITY_ATTRIBUTES {
        nLength: size::<SECURITY_ATTRIBUTES>(),
        lpSecurityDescriptor: descriptor,
        bInheritHandle: FALSE,
    };
    // SAFETY: the descriptor points to the user and the list, which outlive the last call. The path has a terminator.
    let created = unsafe {
        check(InitializeSecurityDescriptor(descriptor, SECURITY_DESCRIPTOR_REVISION))?;
        check(SetSecurityDescriptorOwner(descriptor, user.id(), FALSE))?;
        check(SetSecurityDescriptorDacl(descriptor, TRUE, list.as_ptr().cast(), FALSE))?;
        check(SetSecurityDescriptorControl(descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED))?;
        check(CreateDirectoryW(path.as_ptr(), &attributes))
    };
    // Another process may have been first.
    created.or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })
}

/// Windows passes the change on to all that is in the folder.
fn restrict(folder: &Path, user: &User) -> io::Result<()> {
    let folder = open(folder, FILE_GENERIC_READ | WRITE_DAC)?;
    let list = user.access_list()?;
    let parts = DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
    let unchanged = ptr::null_mut();
    // SAFETY: the folder is open, and the list is whole.
    status(unsafe {
        SetSecurityInfo(
            folder.as_raw_handle(),
            SE_FILE_OBJECT,
            parts,
            unchanged,
            unchanged,
            list.as_ptr().cast(),
            ptr::null(),
        )
    })
}

fn status(code: u32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.cast_signed())) }
}

/// A `TOKEN_USER`, which points to the identifier that follows it, and so must not move.
struct User(Vec<u64>);

impl User {
    fn current() -> io::Result<Self> {
        let mut room = Room::default().to_vec();
        let mut token = ptr::null_mut();
        // SAFETY: the new handle is ours, and the room has the size that is given.
        unsafe {
            check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
            let token = owned(token)?;
            check(GetTokenInformation(
                token.as_raw_handle(),
                TokenUser,
                room.as_mut_ptr().cast(),
                size::<Room>(),
                &mut 0,
            ))?;
        }
        Ok(Self(room))
    }

    fn id(&self) -> PSID {
        // SAFETY: `current` has filled the room with this struct.
        unsafe { (*self.0.as_ptr().cast::<TOKEN_USER>()).User.Sid }
    }

    /// An `ACL` that gives this user everything, in a folder and below it, and others nothing.
    fn access_list(&self) -> io::Result<Room> {
        let mut room = Room::default();
        let list = room.as_mut_ptr().cast();
        let inherited = OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE;
        // SAFETY: the room has the size that is given, and the entry gets a copy of the identifier.
        unsafe {
            check(InitializeAcl(list, size::<Room>(), ACL_REVISION))?;
            check(AddAccessAllowedAceEx(list, ACL_REVISION, inherited, FILE_ALL_ACCESS, self.id()))?;
        }
        Ok(room)
    }

    /// # Safety
    /// `id` must point to a security identifier.
    unsafe fn trusts(&self, id: PSID) -> bool {
        // SAFETY: both are identifiers.
        unsafe {
            EqualSid(id, self.id()) != 0
                || [WinLocalSystemSid, WinBuiltinAdministratorsSid].iter().any(|&known| IsWellKnownSid(id, known) != 0)
        }
    }
}

/// A folder's owner and access list. Either may be null, and both point into the descriptor.
struct Security {
    descriptor: *mut c_void,
    owner: PSID,
    list: *mut ACL,
}

impl Security {
    fn of(folder: &File) -> io::Result<Self> {
        let mut found = Self { descriptor: ptr::null_mut(), owner: ptr::null_mut(), list: ptr::null_mut() };
        let Self { descriptor, owner, list } = &mut found;
        let parts = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
        // SAFETY: the folder is open, and what is not wanted may be null.
        status(unsafe {
            GetSecurityInfo(
                folder.as_raw_handle(),
                SE_FILE_OBJECT,
                parts,
                owner,
                ptr::null_mut(),
                list,
                ptr::null_mut(),
                descriptor,
            )
        })?;
        Ok(found)
    }

    fn is_owned_by(&self, user: &User) -> bool {
        // SAFETY: an owner that is not null is an identifier.
        !self.owner.is_null() && unsafe { user.trusts(self.owner) }
    }

    fn admits_others_than(&self, user: &User) -> bool {
        // SAFETY: a list that is not null is whole.
        let Some(list) = (unsafe { self.list.as_ref() }) else {
            // No list at all admits everyone.
            return true;
        };
        let is_harmless = |index| {
            let mut entry = ptr::null_mut();
            // SAFETY: each entry starts with a header, whose type says what follows it.
            unsafe {
                GetAce(self.list, index, &mut entry) != 0
                    && match (*entry.cast::<ACE_HEADER>()).AceType.into() {
                        ACCESS_ALLOWED_ACE_TYPE => {
                            user.trusts((&raw mut (*entry.cast::<ACCESS_ALLOWED_ACE>()).SidStart).cast())
                        }
                        other => other == ACCESS_DENIED_ACE_TYPE,
                    }
            }
        };
        !(0..list.AceCount.into()).all(is_harmless)
    }
}

impl Drop for Security {
    fn drop(&mut self) {
        // SAFETY: the descriptor is null, or was allocated for us to free.
        unsafe { LocalFree(self.descriptor) };
    }
}

#[cfg(test)]
mod tests {
    use windows_sys::Win32::Security::Authorization::{
        ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
    };
    use windows_sys::Win32::Security::{GetSecurityDescriptorDacl, GetSecurityDescriptorOwner};

    use super::*;

    /// From Windows's notation, in which SY is the system, BA the administrators, BG the guests and BU all users.
    fn security(text: &str) -> Security {
        let mut found = Security { descriptor: ptr::null_mut(), owner: ptr::null_mut(), list: ptr::null_mut() };
        let Security { descriptor, owner, list } = &mut found;
        let parse = ConvertStringSecurityDescriptorToSecurityDescriptorW;
        // SAFETY: the text has a terminator, and the descriptor is read only once it has been made.
        unsafe {
            check(parse(wide(text).as_ptr(), SDDL_REVISION_1, descriptor, ptr::null_mut())).unwrap();
            check(GetSecurityDescriptorOwner(*descriptor, owner, &mut 0)).unwrap();
            check(GetSecurityDescriptorDacl(*descriptor, &mut 0, list, &mut 0)).unwrap();
        }
        found
    }

    #[test]
    fn only_the_system_and_the_administrators_may_share_a_private_folder() {
        let user = User::current().unwrap();
        assert_eq!(["O:BA", "O:BG", "G:BA"].map(|text| security(text).is_owned_by(&user)), [true, false, false]);
        let admits_others = |text| security(text).admits_others_than(&user);
        assert!(!admits_others("D:(D;;FA;;;BG)(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)"));
        // The second admits them only to what is in the folder, and the third has no list.
        assert_eq!(["D:(A;;FA;;;SY)(A;;FR;;;BU)", "D:(A;OIIO;FR;;;BU)", "O:BA"].map(admits_others), [true; 3]);
    }
}
